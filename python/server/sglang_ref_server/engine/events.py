"""What the engine reports about a request."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .request import Request


class Token(NamedTuple):
    """A token with the logprobs that were asked for."""

    token_id: int
    logprob: float | None = None
    top_ids: Sequence[int] = ()  # Best first.
    top_logprobs: Sequence[float] = ()
    requested_logprobs: Sequence[float] = ()  # In the order of Logprobs.token_ids.


@dataclass(frozen=True, slots=True)
class Finish:
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    # A request for no tokens can still ask about the next position.
    lookahead: Token | None = None


@dataclass(frozen=True, slots=True)
class Update:
    """One sample's tokens since its last update. The one with `finish` is its last."""

    request: Request
    index: int
    tokens: tuple[Token, ...]
    cached_tokens: int
    prompt_scores: tuple[Token, ...]  # Only in a sample's first update.
    finish: Finish | None
    drafted_tokens: int  # Both are totals for the sample.
    accepted_tokens: int


class Cause(enum.Enum):
    QUEUE_FULL = enum.auto()
    UNAVAILABLE = enum.auto()
    INTERNAL = enum.auto()


@dataclass(frozen=True, slots=True)
class Failure:
    """Ends every open sample of a request."""

    request: Request
    cause: Cause
    message: str


Event = Update | Failure
