"""The interface between the scheduler and whatever computes the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from .events import Token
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
    counts: Mapping[int, int] | None = None  # Tokens to penalise, and how often each was seen.
    banned: Collection[int] = ()


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. The KV of all before `start` is in its pages."""

    token_ids: Sequence[int]
    start: int
    page_ids: Sequence[int]
    picks: list[Pick]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(slots=True)
class StepPlan:
    spans: list[Span]
    page_copies: list[tuple[int, int]]  # (source, target), made before the spans run.


# For each span, a token per pick; None where the logits were not a distribution.
StepResult = list[list[Token | None]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """What a runner holds."""

    page_count: int
    page_size: int
    # Up to this many tokens, a step costs little more than with one, so a wrong draft is cheap.
    cheap_step_tokens: int = 1
    weight_bytes: int = 0
    kv_bytes: int = 0

    @property
    def tokens(self) -> int:
        return self.page_count * self.page_size


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def run(self, plan: StepPlan) -> StepResult: ...
