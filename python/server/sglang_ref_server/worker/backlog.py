"""What the engine has made for a call, and the caller has yet to read."""

import asyncio
from collections import deque
from collections.abc import Callable

from ..engine.events import Update
from ..engine.request import Request
from . import limits

# A reader that is behind takes up to about this many tokens at once.
_BURST_TOKENS = 32


class Backlog:
    """A queue of one request's updates, with one reader. It belongs to the event loop.

    The engine never waits for a slow reader: a request with too many unread tokens is parked, until
    its reader has caught up with half of them.
    """

    __slots__ = ("_arrival", "_error", "_park", "_parked", "_tokens", "_updates", "is_open")

    def __init__(self, park: Callable[[Request, bool], None]) -> None:
        self.is_open = True  # More may come.
        self._park = park
        self._parked: Request | None = None
        self._updates: deque[Update] = deque()
        self._tokens = 0
        self._error: Exception | None = None
        self._arrival: asyncio.Future[None] | None = None

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self._tokens += len(update.tokens)
        if self._tokens > limits.UNREAD_TOKENS and self._parked is None:
            self._parked = update.request
            self._park(update.request, True)
        if self._arrival is not None:
            self._wake()

    def close(self, error: Exception | None = None) -> None:
        """The reader gets the error after the updates that came before it."""
        self.is_open, self._error = False, error
        self._wake()

    def arrival(self) -> "asyncio.Future[None]":
        """Return a future that the next update, or the end, completes."""
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def take(self) -> Update | None:
        """Return the next update, or None if there is none now. Raises the request's error."""
        if self._updates:
            update = self._updates.popleft()
            self._count_as_read(len(update.tokens))
            return update
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # A cycle through the traceback would keep the request.
        return None

    def take_burst(self, first: Update) -> list[Update]:
        """Add the next few updates to one just taken, while they are cheap and end no sample."""
        updates, taken, tokens = self._updates, [first], 0
        while updates and tokens < _BURST_TOKENS:
            update = updates[0]
            if update.finish or update.vectors or update.request.logprobs:
                break
            taken.append(updates.popleft())
            tokens += len(update.tokens)
        self._count_as_read(tokens)
        return taken

    def _count_as_read(self, tokens: int) -> None:
        self._tokens -= tokens
        if self._parked is not None and self._tokens <= limits.UNREAD_TOKENS // 2:
            self._park(self._parked, False)
            self._parked = None

    def _wake(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is not None and not arrival.done():
            arrival.set_result(None)
