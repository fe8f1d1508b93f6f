"""What a rule makes the model say, in terms of this model's tokens."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sglang_scheduler.script import Rule
from sglang_scheduler.text._replies.writing import Setting

from ...engine.events import Update
from ...engine.request import Request
from .. import executors
from ..context import Operation
from ..deployment import Deployment
from ..errors import backend_errors
from ..generation.pending import PendingRequest
from .logprobs import LogprobRewriter
from .markup import Markup

Tokens = tuple[tuple[int, ...], ...]


class Output:
    """A rule's tokens, logprobs or vector. Any thread may build one."""

    def __init__(self, rule: Rule, deployment: Deployment) -> None:
        """Raises ValueError, with a text that begins with the field."""
        self._deployment, encode = deployment, deployment.encode_text
        self._logprobs = rule._by_sample("logprobs")
        self._vector = array("f", rule.embedding or ())
        self._markup: Markup | None = None
        self._tokens: Tokens = tuple(map(tuple, rule._by_sample("tokens")))
        texts = [rule.text] if isinstance(rule.text, str) else rule.text
        if rule.reasoning is not None or rule.tool_calls:
            self._markup = Markup(rule, texts or [""], deployment)
            self._tokens = self._markup.outputs(Setting())
        elif encode and texts:
            eos = deployment.metadata.eos_token_ids[:1]
            self._tokens = tuple((*encode(t, add_special_tokens=False), *eos) for t in texts)
        size = deployment.metadata.vocab_size
        if not all(each and max(each) < size for each in self._tokens):
            names = ("tokens", "text", "tool_calls", "reasoning")
            name = next(name for name in names if getattr(rule, name) is not None)
            raise ValueError(f"{name} must give one or more tokens, each with an id below {size}")

    def suits(self, operation: Operation) -> bool:
        return not (self._vector if operation == "Generate" else self._tokens or self._logprobs)

    def dictate(self, pending: PendingRequest) -> PendingRequest:
        """Make the engine output the rule's tokens, if it has any."""
        if (markup := self._markup) is None:
            return pending.map(partial(_forced, self._tokens)) if self._tokens else pending

        def written(request: Request) -> Request:
            return _forced(markup.outputs(markup.setting(request, pending.grammar)), request)

        async def step(request: Request) -> Request:
            pool = self._deployment.executors.for_text(sum(map(len, self._tokens)))
            with backend_errors("the rule's markup"):
                return await executors.run(pool, partial(written, request))

        return pending.add_step(step)

    def rewriter(self) -> Callable[[Update], Update]:
        """Return a function that puts the rule's numbers into one call's updates."""
        if self._logprobs:
            return LogprobRewriter(self._logprobs, self._deployment.metadata.vocab_size)
        return self._with_vector

    def _with_vector(self, update: Update) -> Update:
        is_replaced = self._vector and update.vectors
        return replace(update, vectors=(self._vector,)) if is_replaced else update


def _forced(tokens: Tokens, request: Request) -> Request:
    return replace(request, forced_outputs=tokens, constraint=None, processor=None)
