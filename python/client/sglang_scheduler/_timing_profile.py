"""How long a worker's steps take. `calibrate` fits a profile, and the server's sim plays it.

docs/guides/timing.md describes the file.
"""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import NamedTuple

VERSION = 1
# A step has thousands of attended tokens and millions of pairs, and nothing cuts it short.
MOST = {
    "base_ms": 10_000,
    "prefill_base_ms": 10_000,
    "sequence_ms": 10_000,
    "prompt_token_ms": 10_000,
    "min_ms": 10_000,
    "attended_token_ms": 1,
    "prompt_pair_ms": 0.1,
    "jitter": 1,
}
_MOST_COUNT = 2**31 - 1


class Work(NamedTuple):
    """What one step computes."""

    decoded_tokens: int = 0  # A sequence that decodes has one, and more with a draft.
    prompts: int = 0  # This many sequences compute a part of their prompts.
    prompt_tokens: int = 0
    attended_tokens: float = 0  # Each sequence reads its context once.
    prompt_pairs: int = 0  # Each prompt token is compared with itself and all before it.

    @property
    def sequences(self) -> int:
        return self.decoded_tokens + self.prompts


def prompt_pairs(start: int, end: int) -> int:
    """Count the pairs of the prompt tokens from position `start` up to `end`."""
    return (end - start) * (start + end + 1) // 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """The terms of a step's time, and the worker's settings that decide what a step holds."""

    note: str = ""
    base_ms: float = 0.0
    prefill_base_ms: float | None = None  # If this is unset, it is `base_ms`.
    sequence_ms: float = 0.0
    prompt_token_ms: float = 0.0
    min_ms: float = 0.0
    attended_token_ms: float = 0.0
    prompt_pair_ms: float = 0.0
    jitter: float = 0.0
    # These have the names of the server's flags. None leaves a flag's default.
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    max_total_tokens: int | None = None
    disable_radix_cache: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self._told().items():
            if rule := _broken_rule(name, value):
                raise ValueError(f"{name} must be {rule}, got {value!r:.80}")

    @property
    def settings(self) -> dict[str, int]:
        names = (
            "chunked_prefill_size",
            "max_running_requests",
            "max_total_tokens",
            "disable_radix_cache",
        )
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def step_ms(self, work: Work) -> float:
        """Return the mean time of such a step."""
        prefill_base_ms = self.base_ms if self.prefill_base_ms is None else self.prefill_base_ms
        base_ms = max(
            self.base_ms * (work.decoded_tokens > 0), prefill_base_ms * (work.prompts > 0)
        )
        rows_ms = self.sequence_ms * work.sequences + self.prompt_token_ms * work.prompt_tokens
        # However few its rows are, a step has to read all the weights. Attention comes on top.
        return (
            max(base_ms + rows_ms, self.min_ms)
            + self.attended_token_ms * work.attended_tokens
            + self.prompt_pair_ms * work.prompt_pairs
        )

    def share_of_jitter(self, ms: float) -> float:
        """Return how much of `jitter` a step of this length has.

        Small delays average out over a long step, as they would over many steps of one sequence.
        """
        lone_ms = self.step_ms(Work(decoded_tokens=1))
        return math.sqrt(lone_ms / ms) if 0 < lone_ms < ms else 1.0

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **self._told()}, indent=2) + "\n"

    def _told(self) -> dict[str, object]:
        names = (field.name for field in dataclasses.fields(self))
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def _broken_rule(name: str, value: object) -> str | None:
    if name == "note":
        return None if isinstance(value, str) else "text"
    if name == "disable_radix_cache":
        return None if isinstance(value, bool) else "true or false"
    if most := MOST.get(name):
        is_valid = isinstance(value, int | float) and 0 <= value <= most
        return None if is_valid and not isinstance(value, bool) else f"a number from 0 to {most}"
    may_be_off = name == "chunked_prefill_size"
    if type(value) is int and (0 < value <= _MOST_COUNT or (may_be_off and value == -1)):
        return None
    return f"a whole number from 1 to {_MOST_COUNT}" + ", or -1" * may_be_off
