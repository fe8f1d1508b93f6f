"""How much work the engine may take on, and how much it has now."""

import enum
from dataclasses import dataclass, replace


class Suspension(enum.Enum):
    """A reason for which no step may run."""

    PAUSED = enum.auto()
    WEIGHTS_RELEASED = enum.auto()
    KV_RELEASED = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The scheduler's settings. A command may replace them between two steps."""

    # This bounds prompt plus output. It never exceeds the KV pool, so one sample always fits.
    max_length: int
    max_running: int
    max_queued: int
    prefill_tokens_per_step: int
    cache_prefixes: bool = True
    draft_tokens: int = 0  # A sample may draft this many tokens in a step.
    step_delay_s: float = 0.0  # Tests slow the engine down with this wait before each step.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """A snapshot of the scheduler's state and its totals. Any thread may read it."""

    limits: Limits
    suspensions: frozenset[Suspension]
    weight_version: str
    # The epoch counts how often the weights were replaced. KV is reused only within one epoch.
    weights_epoch: int
    weights_digest: str  # The digest is empty unless the engine exchanges KV with a peer.
    cached_pages: int
    running: int
    waiting: int
    claimed: int  # This many of the running and waiting are claims, with nothing to compute.
    retracted: int  # These samples wait again after they lost their pages.
    parked: int  # These samples wait for a slow reader to catch up.
    waiting_tokens: int
    used_tokens: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int  # The model has run this many positions.
    generated_tokens: int
    preemptions: int
    verifications: int
    drafted_tokens: int
    accepted_tokens: int

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)


class SampledLoad:
    """The load as last noted, which is at each prefill, every so many steps, and when idle.

    The engine's thread calls `observe`. It replaces `load` whole, so any thread may read that.
    """

    def __init__(self, first: Load, interval_steps: int) -> None:
        self.load = self._latest = first
        self._interval_steps = interval_steps

    def observe(self, load: Load) -> None:
        before, self._latest = self._latest, load
        if load.running <= load.claimed or load.suspensions:
            self.load = load
        elif load.prompt_tokens != before.prompt_tokens:  # A prompt is not yet running then.
            self.load = replace(load, running=min(before.running, load.running))
        elif load.steps - self.load.steps >= self._interval_steps:
            self.load = load
