"""How much the engine may take on, and how much it has."""

import enum
from dataclasses import dataclass


class Suspension(enum.Enum):
    """A reason for which no step may run."""

    PAUSED = enum.auto()
    WEIGHTS_RELEASED = enum.auto()
    KV_RELEASED = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_length: int  # Prompt plus output. At most the pool, so that one sample always fits.
    max_running: int
    max_queued: int
    prefill_tokens_per_step: int
    cache_prefixes: bool = True
    draft_tokens: int = 0  # Per sample and step.
    step_delay_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The scheduler's state between two steps, and its totals since it started."""

    limits: Limits
    suspensions: frozenset[Suspension]
    weight_version: str
    weights_epoch: int  # How often they were replaced. KV is good only within one epoch.
    weights_digest: str  # Empty unless another engine needs to know.
    cached_pages: int
    running: int
    waiting: int
    retracted: int  # Waiting again after a preemption.
    parked: int  # Waiting for their readers.
    waiting_tokens: int
    used_tokens: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int  # Positions that the model has run.
    generated_tokens: int
    preemptions: int
    verifications: int
    drafted_tokens: int
    accepted_tokens: int

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)
