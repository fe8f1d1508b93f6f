"""The wait between the signal to stop and the engine's end."""

import asyncio
import contextlib
from collections.abc import Callable


class Drain:
    """Counts what a stopping worker still owes: unread replies, and KV promised to a peer.

    It belongs to the event loop. Once `begun` is set, the worker admits no more requests.
    """

    def __init__(self) -> None:
        self.begun = asyncio.Event()
        self._delays = 0
        self._is_over = asyncio.Event()

    def delay(self) -> Callable[[], None]:
        """Keep a drain waiting until the result is called."""
        self._delays += 1

        def end_delay() -> None:
            self._delays -= 1
            if not self._delays and self.begun.is_set():
                self._is_over.set()

        return end_delay

    def cut_short(self) -> None:
        self._is_over.set()

    async def wait(self, timeout_s: float) -> bool:
        """Return whether the drain was over in time."""
        return not self._delays or await wait_for(self._is_over, timeout_s)


async def wait_for(event: asyncio.Event, timeout_s: float) -> bool:
    if timeout_s > 0:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(event.wait(), timeout_s)
    return False
