"""The server under test: calls to it, and what is learnt of it once for all checks."""

import functools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.samples import Sample, samples_of
from sglang_scheduler._conformance.verdicts import Failed, Skipped, clip
from sglang_scheduler._conformance.wires import PROMPT, Ask, Wire, new_id
from sglang_scheduler._transport import Endpoint
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler.errors import SchedulerError, ServerError
from sglang_scheduler.text import Tokenizer

FORCE = 100.0  # A logit_bias that outweighs any model's own preference.
_LONGEST_REFUSED_PROMPT = 16_000_000  # A message of 16 MB.
_NEED_A_TOKENIZER = {
    *("stop", "min_new_tokens"),
    *("regex", "json_schema", "ebnf_grammar", "structural_tag"),
}
_NOT_REACHED = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    tolerance: float = 0.25
    """Two steps of a bfloat16 logit between 16 and 32."""
    timeout_s: float = 60.0
    max_prompt_tokens: int = 2048
    flush_cache: bool = False
    risky: bool = False
    slow: bool = False
    settle_s: float = 5.0
    """How long load figures may lag behind the work."""
    ping_interval_s: float = 10.0


class Target:
    def __init__(
        self,
        endpoint: Endpoint,
        revision: Dialect,
        settings: Settings,
        load_tokenizer: Callable[[], Tokenizer],
    ) -> None:
        self.endpoint, self.revision, self.settings = endpoint, revision, settings
        self.wire = Wire(revision)
        self.tolerance = settings.tolerance
        self._load_tokenizer = load_tokenizer
        self._channel = endpoint.open(grpc)
        self._calls: list[Call] = []

    def reach(self) -> None:
        """Raise one error for a server that would fail every check alike."""
        call = self.call("GetModelInfo", Empty(), Empty).drain()
        if call.code in _NOT_REACHED:
            raise ServerError(call.code, call.details)

    def cancel_calls(self) -> None:
        while self._calls:
            self._calls.pop().cancel()

    def close(self) -> None:
        self._channel.close()

    def call(
        self,
        method: str,
        request: Any,
        reply_type: Any,
        *,
        service: str | None = None,
        timeout_s: float | None = None,
    ) -> Call:
        # On the wire a unary call is a stream of one reply.
        send = self._channel.unary_stream(f"/{service or self.revision.service}/{method}")
        stream = send(
            request.SerializeToString(),
            timeout=timeout_s or self.settings.timeout_s,
            metadata=self.endpoint.metadata,
        )
        self._calls.append(call := Call(method, stream, reply_type))
        return call

    def query(self, method: str) -> Any:
        """The reply to an empty request."""
        reply_type = self.wire.message(f"{method}Response")
        return self.call(method, Empty(), reply_type).only_reply()

    def start(self, ask: Ask, timeout_s: float | None = None) -> Call:
        self.need_generation()
        request, reply_type = self.wire.generate(ask), self.wire.pb.GenerateResponse
        return self.call("Generate", request, reply_type, timeout_s=timeout_s)

    def begin(self, ask: Ask) -> Call:
        """Start a streamed request, and wait until it runs."""
        call = self.start(ask)
        if not call.read():
            call.succeeded()
        return call

    def long_ask(self, n: int = 1) -> Ask:
        """One that is meant to be ended early. The server lowers its limit to fit the context."""
        self.need_generation()
        self.need_room(256)
        return Ask(n=n, tokens=10_000, stream=True)

    def finish(self, ask: Ask) -> Call:
        call = self.start(ask).drain()
        error = (call.error() or "").lower()
        is_lacking = "tokenizer" in error or "grammar-backend" in error
        if is_lacking and _NEED_A_TOKENIZER & ask.sampling.keys():
            raise Skipped(f"the server refuses it: {clip(call.error() or '')}")
        return call

    def samples(self, ask: Ask) -> list[Sample]:
        return samples_of(self.finish(ask), ask)

    def sample(self, **fields: Any) -> Sample:
        return self.samples(Ask(**fields))[0]

    def abort(self, request_id: str) -> Any:
        request = self.wire.abort(request_id)
        return self.call("Abort", request, self.wire.pb.AbortResponse).only_reply()

    def embed(self, ids: Sequence[int]) -> Call:
        request = self.wire.pb.EmbedRequest(request_id=new_id(), tokenized={"input_ids": ids})
        return self.call("Embed", request, self.wire.pb.EmbedResponse)

    @functools.cached_property
    def model(self) -> Any:
        return self.query("GetModelInfo")

    @functools.cached_property
    def generates(self) -> bool:
        try:
            return bool(self.model.is_generation)
        except (Skipped, Failed):
            # Only a server that refuses Generate and serves Embed is taken for an embedder.
            request = self.wire.generate(Ask(tokens=1))
            call = self.call("Generate", request, self.wire.pb.GenerateResponse)
            return call.error() is None or self.embed(PROMPT).error() is not None

    @property
    def input_limit(self) -> int:
        if self.model.max_req_input_len <= 0:
            raise Skipped("the server does not tell max_req_input_len")
        return int(self.model.max_req_input_len)

    def overlong_prompt(self) -> list[int]:
        if self.input_limit > _LONGEST_REFUSED_PROMPT:
            raise Skipped("the context is too long to overflow")
        if not self.wire.is_vllm:
            flags = self.query("GetServerInfo").server_args.fields
            if "allow_auto_truncate" in flags and flags["allow_auto_truncate"].bool_value:
                raise Skipped("the server cuts long prompts")
        return [PROMPT[0]] * (self.input_limit + 1)

    def need_generation(self) -> None:
        if not self.generates:
            raise Skipped("the model does not generate")

    def need_risk(self) -> None:
        """SGLang's own servicers pass bad values to the engine unchecked, which may crash it."""
        if self.revision.name != "sglang" and not self.wire.is_vllm and not self.settings.risky:
            raise Skipped("it needs --risky: an engine that does not refuse this may crash")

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
        """A token that reads the same however often it is repeated, and its text."""
        for token in self.tokenizer.encode("(q)", add_special_tokens=False):
            if self.tokenizer.decode([token] * 3) == "qqq":
                return token, "q"
        raise Skipped('the tokenizer has no token for "q"')

    def requests_in_flight(self) -> int:
        try:
            return sum(
                each.num_running_reqs + each.num_waiting_reqs
                for each in self.query("GetLoads").loads
            )
        except Skipped:
            return int(self.query("GetServerInfo").active_requests)

    def settle(self) -> int:
        """Wait a little for the server to fall idle. Returns the requests that it still has."""
        deadline = time.monotonic() + self.settings.settle_s
        while (count := self.requests_in_flight()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return count

    def need_idle(self) -> None:
        if self.settle():
            raise Skipped("the server is busy with other requests")


def fresh_prompt(length: int) -> list[int]:
    """One that no cache holds."""
    return random.SystemRandom().choices(range(40, 120), k=length)
