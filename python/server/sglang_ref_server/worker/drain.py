"""The wait between the signal to stop and the engine's end."""

import asyncio
from collections.abc import Callable

from .timeouts import is_set_within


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
        return not self._delays or await is_set_within(timeout_s, self._is_over)
