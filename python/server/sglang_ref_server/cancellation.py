"""How slow work on a thread learns that its caller has left.

`worker/executors.py` gives each piece of work a `Cancellation`. The two functions here find it
through the thread, so a back end needs no extra argument. On any other thread they do nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds work that nobody waits for. It is no `Exception`, so that handlers let it pass."""


class Cancellation:
    """Whether one piece of work is still wanted. Any thread may cancel it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._actions: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            actions = [] if self.is_cancelled else self._actions
            self.is_cancelled = True
            for action in actions:
                action()

    def run(self, work: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            stop_if_cancelled()
            return work()
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def calling(self, action: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            if self.is_cancelled:
                raise Cancelled
            self._actions.append(action)
        try:
            yield
        finally:
            with self._lock:
                self._actions.remove(action)


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def stop_if_cancelled() -> None:
    """Raise `Cancelled` if the caller has left. Slow work calls this between its pieces."""
    if (cancellation := _current.get()) is not None and cancellation.is_cancelled:
        raise Cancelled


def on_cancel(action: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Break a wait inside the block if the caller leaves, as by shutting a socket.

    The action runs on the event loop, so it must neither block nor raise.
    """
    return (_current.get() or Cancellation()).calling(action)
