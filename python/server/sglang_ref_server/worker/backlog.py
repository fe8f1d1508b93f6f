"""What the engine has made for a call, and the caller has yet to read."""

import asyncio
from collections import deque
from collections.abc import Callable

from ..engine.events import Token, Update
from ..engine.request import Request
from . import limits
from .pacing import Pacer

_STREAK_TOKENS = 32  # Encoding a streak must not hold up the other streams.


class Streak(Update):
    """The updates of several steps in a row, each of which had one token without logprobs."""

    __slots__ = ()


class Backlog:
    """A queue of one request's updates, with one reader. It belongs to the event loop.

    A request with too many unread tokens is parked, until its reader has caught up with half of
    them.
    """

    __slots__ = (
        *("_arrival", "_error", "_kind", "_latest", "_loop", "_pacer", "_park", "_parked"),
        *("_tokens", "_updates", "is_open"),
    )

    def __init__(
        self, park: Callable[[Request, bool], None], pacer: Pacer, *, makes_streaks: bool
    ) -> None:
        self.is_open = True  # More may come.
        self._park, self._pacer, self._loop = park, pacer, asyncio.get_running_loop()
        self._kind = Streak if makes_streaks else Update
        self._parked: Request | None = None
        self._updates: deque[Update] = deque()
        self._latest: dict[int, Update] = {}  # An open sample's index gives its last update.
        self._tokens = 0
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None

    def add(self, update: Update) -> None:
        self._updates.append(update)
        if update.finish is None:
            self._latest[update.index] = update
        else:
            self._latest.pop(update.index, None)
        self._count_as_unread(update.request, len(update.tokens))

    def add_token(self, index: int, token: Token) -> None:
        """Add an entry of a `Decoded` event."""
        last = self._updates[-1] if self._updates else None
        if type(last) is Streak and last.index == index and len(last.tokens) < _STREAK_TOKENS:
            last.tokens += (token,)
        else:
            last = self._latest[index]
            # `dataclasses.replace` would take several times as long.
            update = self._kind(
                last.request,
                index,
                None,
                (token,),
                last.cached_tokens,
                last.stored_tokens,
                reasoning_tokens=last.reasoning_tokens,
                drafted_tokens=last.drafted_tokens,
                accepted_tokens=last.accepted_tokens,
                versions=last.versions,
                preemptions=last.preemptions,
                timing=last.timing,
            )
            self._updates.append(update)
        self._count_as_unread(last.request, 1)

    def close(self, error: Exception | None = None) -> None:
        """The reader gets the error after the updates that came before it."""
        self.is_open, self._error = False, error
        self._wake()

    def arrival(self) -> "asyncio.Future[None]":
        """Return a future that the next update, or the end, completes."""
        self._pacer.caught_up(self)
        self._arrival = self._loop.create_future()
        return self._arrival

    def take(self) -> Update | None:
        """Return the next update, or None if there is none now. Raises the request's error."""
        if self._updates:
            update = self._updates.popleft()
            self._tokens -= len(update.tokens)
            if self._parked is not None and self._tokens <= limits.UNREAD_TOKENS // 2:
                self._park(self._parked, False)
                self._parked = None
            return update
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # A cycle through the traceback would keep the request.
        return None

    def _count_as_unread(self, request: Request, tokens: int) -> None:
        self._tokens += tokens
        if self._tokens > limits.UNREAD_TOKENS and self._parked is None:
            self._parked = request
            self._park(request, True)
        if self._arrival is not None:
            self._wake()

    def _wake(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is not None and not arrival.done():
            arrival.set_result(None)
            self._pacer.woke(self)
