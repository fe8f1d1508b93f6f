"""The interface between the scheduler and whatever computes the model."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .conditioning import PLAIN, Conditioning
from .events import Fault, Token
from .request import Logprobs, Sampling


@dataclass(slots=True, kw_only=True)
class Pick:
    """One token to read from the logits at `position`: drawn, or given and only scored."""

    position: int
    sampling: Sampling
    logprobs: Logprobs | None
    given: int | None = None
    # The draw is the first kept token, in id order, whose cumulative share exceeds this.
    uniform: float = 0.0
    counts: Mapping[int, int] | None = None  # Tokens to penalise, and their count in the output.
    banned: Collection[int] = ()
    process: Callable[[Any], Any] | None = None  # See Processor.
    allowed: bytes | None = None  # See Constraint.

    @property
    def alters_logits(self) -> bool:
        bias = self.sampling.logit_bias
        return bool(self.counts or self.banned or bias or self.process or self.allowed)


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. The KV of all before `start` is in its pages."""

    token_ids: Sequence[int]
    start: int
    page_ids: Sequence[int]
    picks: list[Pick]
    conditioning: Conditioning = PLAIN
    vectors_from: int | None = None  # The first position whose vector is wanted.
    decodes: bool = False  # It starts at the newest token of an output.
    exports_kv: bool = False  # Of every position of the sequence before the span's last.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class KvImport(NamedTuple):
    """Exported KV has Capacity.token_bytes for each position, in order."""

    page_ids: Sequence[int]
    positions: range
    data: memoryview  # Of those positions.


@dataclass(slots=True)
class StepPlan:
    spans: list[Span]
    page_copies: list[tuple[int, int]]  # (source, target), made before the spans run.
    kv_imports: list[KvImport] = field(default_factory=list)  # Written after the copies.


class Outcome(NamedTuple):
    """Of one span."""

    tokens: Sequence[Token | Fault]  # One for each pick.
    vectors: "array[float] | None" = None  # Hidden states, or from a pooling model its vector.
    kv: bytes = b""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """What a runner holds."""

    page_count: int
    page_size: int
    # Up to this many tokens, a step costs little more than with one, so a wrong draft is cheap.
    cheap_step_tokens: int = 1
    whole_prompts: bool = False  # It keeps no KV, so a span must be its whole sequence.
    weight_bytes: int = 0
    graph_bytes: int = 0
    token_bytes: int = 0  # Of KV.

    @property
    def tokens(self) -> int:
        return self.page_count * self.page_size


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def run(self, plan: StepPlan) -> list[Outcome]:
        """Raises MemoryError if the device is short of memory."""
