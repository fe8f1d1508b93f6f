"""What two servers' answers to one prompt amount to."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["same", "near-tie", "drifts", "diverges"]
VERDICTS: tuple[Verdict, ...] = ("same", "near-tie", "drifts", "diverges")


def distance(one: float, other: float) -> float:
    """Measure how far apart two logprobs are. Equal infinities agree, and NaN never does."""
    if one == other:
        return 0.0
    return math.inf if math.isnan(one - other) else abs(one - other)


@dataclass(frozen=True, slots=True)
class RatedToken:
    """A token, and the logprob that each server gives it after the same tokens."""

    token_id: int
    logprob_a: float
    logprob_b: float

    @property
    def gap(self) -> float:
        return distance(self.logprob_a, self.logprob_b)


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first place where the two outputs differ."""

    position: int
    """The position counts output tokens, from 0."""
    a: RatedToken | None
    """A's choice, or None if its output had ended."""
    b: RatedToken | None

    @property
    def margin(self) -> float:
        """How far apart the two choices are, for the server that tells them apart best."""
        if self.a is None or self.b is None:
            return math.inf
        return max(
            distance(self.a.logprob_a, self.b.logprob_a),
            distance(self.a.logprob_b, self.b.logprob_b),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    """The two workers' answers to one prompt."""

    name: str
    prompt: str
    prompt_ids: list[int]
    tokens: list[RatedToken]
    """The tokens of A's output, as both workers rate them."""
    output_b: list[int]
    divergence: Divergence | None
    tolerance: float

    @property
    def max_gap(self) -> float:
        return max((each.gap for each in self.tokens), default=0.0)

    @property
    def verdict(self) -> Verdict:
        # Two logprobs that each move by the tolerance can close a margin of twice that.
        if self.divergence and self.divergence.margin > 2 * self.tolerance:
            return "diverges"
        if self.max_gap > self.tolerance:
            return "drifts"
        return "near-tie" if self.divergence else "same"

    @property
    def differs(self) -> bool:
        return self.verdict in ("drifts", "diverges")


def first_difference(a: Sequence[int], b: Sequence[int]) -> int | None:
    pairs = enumerate(zip(a, b, strict=False))
    shorter = None if len(a) == len(b) else min(len(a), len(b))
    return next((at for at, (one, other) in pairs if one != other), shorter)


def mean_gap(comparisons: Sequence[Comparison]) -> float:
    return statistics.fmean([token.gap for each in comparisons for token in each.tokens] or [0.0])


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerIdentity:
    """What a report says about one of the two workers."""

    label: str
    target: str
    protocol: str
    model: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The comparisons of all the prompts."""

    a: WorkerIdentity
    b: WorkerIdentity
    tolerance: float
    comparisons: list[Comparison]

    @property
    def differs(self) -> bool:
        return any(each.differs for each in self.comparisons)

    @property
    def max_gap(self) -> float:
        return max(each.max_gap for each in self.comparisons)

    @property
    def token_count(self) -> int:
        return sum(len(each.tokens) for each in self.comparisons)

    @property
    def counts(self) -> dict[Verdict, int]:
        verdicts = [each.verdict for each in self.comparisons]
        return {verdict: verdicts.count(verdict) for verdict in VERDICTS}
