"""The server under test, and the user's settings for a run."""

import contextlib
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from sglang_scheduler._conformance.adapters.interface import Adapter
from sglang_scheduler._conformance.calls import Call, Channel
from sglang_scheduler._conformance.replies import ModelInfo, Reply
from sglang_scheduler._conformance.requests import PROMPT, Request
from sglang_scheduler._conformance.samples import Sample, samples_of
from sglang_scheduler._conformance.verdicts import Failed, Skipped, clip, expect
from sglang_scheduler._transport import Endpoint
from sglang_scheduler.errors import SchedulerError, ServerError
from sglang_scheduler.text import Tokenizer

FORCE = 100.0  # A logit bias of this size outweighs any model's own preference.
_LONGEST_REFUSED_PROMPT = 16_000_000  # So many tokens make a message of 16 MB.
_LONG_OUTPUT = 10_000
_NEED_A_TOKENIZER = {
    *("stop", "min_new_tokens"),
    *("regex", "json_schema", "ebnf_grammar", "structural_tag"),
}
_STEPS_IN_A_TIMEOUT = 64
_PROMPT_TOKENS_IN_A_STEP = 8  # On a CPU, reading so many tokens takes about as long as writing one.


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The flags of `check`, and two waits that only tests shorten."""

    tolerance: float = 0.25
    """How far two logprobs may differ. The default is two steps of a bfloat16 from 16 to 32."""
    timeout_s: float = 60.0
    max_prompt_tokens: int = 2048
    flush_cache: bool = False
    risky: bool = False
    slow: bool = False
    settle_s: float = 5.0
    """How long load figures and the end of a stream may lag behind the engine."""
    ping_interval_s: float = 10.0


class Target:
    """The server under test, as the checks see it. It belongs to the thread that runs them.

    It speaks only through its adapter, and asks for the model's description and the tokenizer
    once. Each `need_*` method skips the check unless the server can do what the check needs.
    It remembers the ids of long requests, so that none goes on running after its check.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        adapter_type: type[Adapter],
        settings: Settings,
        load_tokenizer: Callable[[], Tokenizer],
    ) -> None:
        self.endpoint, self.settings = endpoint, settings
        self.tolerance = settings.tolerance
        self._load_tokenizer = load_tokenizer
        self._channel = Channel(endpoint, settings.timeout_s)
        self.adapter, self.dialect = adapter_type(self._channel), adapter_type.dialect
        self._long_request_ids: list[str] = []
        self._obeys_bias: bool | None = None

    def reach(self) -> None:
        """Raise one error for a server that would fail every check alike."""
        call = self.adapter.probe()
        if call.is_unanswered():
            raise ServerError(call.code or StatusCode.UNKNOWN, call.details)

    def expect_reachable(self) -> None:
        call = self.adapter.probe()
        expect(not call.is_unanswered(), "the server after this check", "an answer", call.outline())

    def expect_serving(self, after: str) -> None:
        """A server whose engine has died refuses everything, so a refusal alone shows nothing."""
        call = self.start(Request(tokens=1)) if self.generates else self.adapter.embed(PROMPT)
        expect(call.error() is None, f"a good request after {after}", "an answer", call.outline())

    def end_work(self) -> None:
        """End what a check left running. Some engines go on with a cancelled call's samples."""
        self._channel.cancel_calls()
        while self._long_request_ids:
            with contextlib.suppress(Failed, Skipped):
                self.adapter.abort(self._long_request_ids.pop())

    def close(self) -> None:
        self._channel.close()

    def start(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        """Send a request, and return at once."""
        self.need_generation()
        if lacking := request.features & self.dialect.lacks:
            raise self.dialect.lacking(f"support for {min(lacking)}")
        self.need_harmless(request.features)
        if _NEED_A_TOKENIZER & request.sampling.keys():
            self._need_text()
        if request.bias and not self.obeys_bias():
            raise Skipped("it forces a token with logit_bias, which the server ignores")
        return self.adapter.generate(request, timeout_s)

    def begin(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        """Start a streamed request, and wait until it runs."""
        call = self.start(request, timeout_s)
        call.advance()
        return call

    def time_for(self, request: Request) -> float:
        """Give a long request more than one timeout, so that a slow engine does not fail."""
        steps = (request.tokens or 0) + len(request.prompt) / _PROMPT_TOKENS_IN_A_STEP
        return self.settings.timeout_s * max(1, steps / _STEPS_IN_A_TIMEOUT)

    def long_request(self, n: int = 1) -> Request:
        """Make a request that runs long enough to be ended early, and that fits the context."""
        self.need_generation()
        self.need_room(256)
        tokens = _LONG_OUTPUT
        with contextlib.suppress(Skipped):  # The server may not tell its limit.
            tokens = min(tokens, self.input_limit - len(PROMPT))
        request = Request(n=n, tokens=tokens, stream=True)
        self._long_request_ids.append(request.request_id)
        return request

    def n_or_one(self, n: int) -> int:
        """Choose the samples of a check that is better with several, but also works with one."""
        return 1 if "n" in self.dialect.lacks else n

    def finish(self, request: Request) -> Call[list[Reply]]:
        """Run a request to its end. The check is skipped if the server cannot work with text."""
        call = self.start(request, self.time_for(request)).drain()
        error = (call.error() or "").lower()
        is_lacking = "tokenizer" in error or "grammar-backend" in error
        if is_lacking and (request.text or _NEED_A_TOKENIZER & request.sampling.keys()):
            raise Skipped(f"the server refuses it: {clip(call.error() or '')}")
        return call

    def samples(self, request: Request) -> list[Sample]:
        return samples_of(self.finish(request), request)

    def sample(self, **fields: Any) -> Sample:
        """Run a `Request` with these fields, and return its first sample."""
        return self.samples(Request(**fields))[0]

    def chunked_sample(self, **fields: Any) -> tuple[Sample, int]:
        """Stream a sample in several chunks if possible, since a busy server may join a few.

        Returns the count of tokens that it asked for too.
        """
        for tokens in (5, 48):
            sample = self.sample(stream=True, tokens=tokens, **fields)
            if sum(bool(chunk.ids) for chunk in sample.chunks) > 1:
                break
        return sample, tokens

    @functools.cached_property
    def model(self) -> ModelInfo:
        return self.adapter.model_info()

    @functools.cached_property
    def generates(self) -> bool:
        try:
            return self.model.generates
        except (Skipped, Failed):
            # Only a server that refuses to generate and does embed is taken for an embedder.
            call = self.adapter.generate(Request(tokens=1))
            return call.error() is None or self.adapter.embed(PROMPT).error() is not None

    def obeys_bias(self) -> bool:
        """False only if a forced token fails to come. An error is for the check itself to meet."""
        if self._obeys_bias is None:
            call = self.adapter.generate(Request(tokens=2, bias={PROMPT[1]: FORCE}))
            if not call.error() and (ids := [i for reply in call.result() for i in reply.ids]):
                self._obeys_bias = PROMPT[1] in ids
        return self._obeys_bias is not False

    @property
    def input_limit(self) -> int:
        field, limit = "input_limit", self.model.input_limit
        if field in self.dialect.lacks:
            field, limit = (
                "context_length",
                self.model.context_length - self.dialect.reserved_tokens,
            )
        if limit <= 0:
            raise Skipped(f"the server does not tell {self.dialect.name_of(field)}")
        return limit

    def overlong_prompt(self) -> list[int]:
        if self.input_limit > _LONGEST_REFUSED_PROMPT:
            raise Skipped("the context is too long to overflow")
        if self.adapter.truncates_prompts():
            raise Skipped("the server cuts long prompts")
        return [PROMPT[0]] * ((self.model.input_limit or self.model.context_length) + 1)

    def need_field(self, name: str) -> None:
        if name in self.dialect.lacks:
            raise self.dialect.lacking(self.dialect.name_of(name))

    def need_generation(self) -> None:
        if not self.generates:
            raise Skipped("the model does not generate")

    def need_harmless(self, features: set[str]) -> None:
        if not self.settings.risky and (risky := features & self.dialect.risky):
            name = self.dialect.name_of(min(risky))
            raise Skipped(f"it needs --risky: {name} crashes some engines of this protocol")

    def need_risk(self) -> None:
        """Skip if a bad value would reach the engine unchecked, unless the user allows that."""
        if not self._may_send_anything:
            raise Skipped("it needs --risky: an engine that does not refuse this may crash")

    def _need_text(self) -> None:
        """An engine that has no tokenizer and checks nothing dies of a stop string."""
        with contextlib.suppress(Skipped):  # The server may not tell.
            if self._may_send_anything or self.adapter.has_tokenizer():
                return
        raise Skipped("it needs --risky: the engine may have no tokenizer, and crash on text")

    @property
    def _may_send_anything(self) -> bool:
        return self.dialect.validates_requests or self.settings.risky

    def need_room(self, tokens: int) -> None:
        """Skip if the context is known to be too small for so many tokens."""
        try:
            limit = self.input_limit
        except Skipped:
            return
        if limit <= tokens:
            raise Skipped(f"it needs a context of more than {tokens} tokens")

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | str:
        """The tokenizer, or the reason why there is none."""
        try:
            return self._load_tokenizer()
        except (SchedulerError, ImportError, OSError, ValueError) as error:
            return clip(str(error))

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, str):
            raise Skipped(f"it needs the tokenizer: {self._tokenizer}")
        return self._tokenizer

    def letter(self) -> tuple[int, str]:
        """Find a token that reads the same however often it is repeated. Returns its text too."""
        for token in self.tokenizer.encode("(q)", add_special_tokens=False):
            if self.tokenizer.decode([token] * 3) == "qqq":
                return token, "q"
        raise Skipped('the tokenizer has no token for "q"')


def fresh_prompt(length: int) -> list[int]:
    """Make a random prompt, which no cache has seen."""
    return random.SystemRandom().choices(range(40, 120), k=length)
