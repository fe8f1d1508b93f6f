"""Waiting with a time limit.

Before Python 3.12, `asyncio.wait_for` swallows a cancellation that arrives together with its
result. The work of a caller who has left would then go on.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_TICK_S = 0.001


class Timer:
    """Calls back on the event loop, never early. uvloop's own timers may be, by over a tick."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._due_at, self._callback = time.monotonic() + seconds, callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        if (left_s := self._due_at - time.monotonic()) > 0:
            self._handle = asyncio.get_running_loop().call_later(max(left_s, _TICK_S), self._check)
        else:
            self._callback()


async def within(timeout_s: float | None, work: Awaitable[T]) -> T:
    """Raises `asyncio.TimeoutError`. The work is cancelled if it is not done when this ends."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future], timeout=timeout_s)
        if not future.done():
            raise asyncio.TimeoutError
        return future.result()
    finally:
        future.cancel()


async def is_set_within(timeout_s: float | None, event: asyncio.Event) -> bool:
    try:
        return await within(timeout_s, event.wait())
    except asyncio.TimeoutError:
        return False
