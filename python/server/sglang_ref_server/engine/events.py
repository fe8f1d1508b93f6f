"""What the engine reports about its requests and its prefix cache."""

import enum
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .conditioning import PageKey
from .request import Request


class Token(NamedTuple):
    """A token with the logprobs that were asked for."""

    token_id: int
    logprob: float | None = None
    top_ids: Sequence[int] = ()  # The likeliest token comes first.
    top_logprobs: Sequence[float] = ()
    requested_logprobs: Sequence[float] = ()  # They are in the order of Logprobs.token_ids.
    rank: int = 0  # This many tokens, itself included, are at least as likely.


@dataclass(frozen=True, slots=True)
class Finish:
    """Why a sample ended. `matched` is the stop token or stop string, if one ended it."""

    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    # A request for no tokens can still ask about the next position.
    lookahead: Token | None = None
    # These runs hold the routed experts of each asked position but the last token's, as int32.
    experts: tuple[memoryview, ...] = ()


class VersionStart(NamedTuple):
    """A sample's output from `start` on was drawn under this weight version."""

    version: str
    start: int


class Timing(NamedTuple):
    """When a request joined the queue, left it, and had its prompt computed: `time.monotonic`."""

    queued_at: float
    admitted_at: float
    prefilled_at: float


@dataclass(slots=True)  # Freezing it would double what a token costs the engine.
class Update:
    """One sample's tokens since its last update. The one with `finish` is its last."""

    request: Request
    index: int
    finish: Finish | None
    tokens: tuple[Token, ...] = ()
    cached_tokens: int = 0
    # This many of the cached tokens came from the tier on disk. It is None if there is none.
    stored_tokens: int | None = None
    prompt_scores: tuple[Token, ...] = ()  # Only a sample's first update has them.
    # These are runs of hidden states, or the pooled vector.
    vectors: "tuple[array[float], ...]" = ()
    reasoning_tokens: int = 0  # This count and the next two are the sample's totals.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    versions: tuple[VersionStart, ...] = ()  # These cover the sample's whole output so far.
    preemptions: int = 0  # The sample has lost its pages this many times.
    timing: Timing | None = None  # It is known once the prompt is computed.


@dataclass(frozen=True, slots=True)
class Decoded:
    """Each of these samples has gained one token without logprobs, and goes on.

    An entry stands for an `Update` with that token alone. It has no prompt scores or vectors, and
    all else is as in the sample's last `Update`, of which there has been one with tokens.
    """

    requests: Sequence[Request]
    indexes: Sequence[int]
    token_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Started:
    """The prompt is computed, whether or not the caller hears of the first token yet."""

    request: Request
    cached_tokens: int
    kv: bytes  # The KV is empty unless the request exports it.
    weights_epoch: int  # The prompt's computing began in this epoch.


@dataclass(frozen=True, slots=True)
class UsedVersion:
    """The request has KV from a weight version other than its last."""

    request: Request
    version: str


class Cause(enum.Enum):
    """Why a request failed."""

    QUEUE_FULL = enum.auto()
    NO_MEMORY = enum.auto()
    UNAVAILABLE = enum.auto()
    NO_VALID_TOKEN = enum.auto()  # The request's own constraint, bias or processor left no way on.
    INTERNAL = enum.auto()


class Fault(NamedTuple):
    """A failure that is not yet tied to a request. A runner returns one in place of a token."""

    cause: Cause
    message: str


NO_TOKEN_LEFT = "the constraint, bias, minimum length and processor together allow no token"


def processor_fault(error: Exception) -> Fault:
    problem = f"custom_logit_processor: it raised {type(error).__name__}; see the log"
    return Fault(Cause.NO_VALID_TOKEN, problem)


@dataclass(frozen=True, slots=True)
class Failure:
    """A request has failed. This event ends all of its open samples."""

    request: Request
    cause: Cause
    message: str


Event = Update | Decoded | Started | UsedVersion | Failure


@dataclass(frozen=True, slots=True)
class Stored:
    """A page has entered the prefix cache."""

    block_hash: int
    parent_hash: int | None
    key: PageKey


@dataclass(frozen=True, slots=True)
class Removed:
    """A page was evicted from the prefix cache."""

    block_hash: int


@dataclass(frozen=True, slots=True)
class Cleared:
    """The prefix cache was emptied."""


CacheChange = Stored | Removed | Cleared
