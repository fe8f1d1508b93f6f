"""How much the engine may take on, and how much it has."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_length: int  # Prompt plus output. At most the pool, so that one sample always fits.
    max_running: int
    max_queued: int
    prefill_tokens_per_step: int
    cache_prefixes: bool = True
    draft_tokens: int = 0  # Per sample and step.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The scheduler's state between two steps, and its totals since it started."""

    running: int
    waiting: int
    retracted: int  # Waiting again after a preemption.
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
