"""Lets updates and uploaded adapters take turns, so that only one has its tensors in memory."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .. import limits
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind

T = TypeVar("T")


class Staging:
    """Runs the calls that bring tensors. It belongs to the event loop.

    A call that is cancelled keeps its turn until its threads have stopped and its tensors are gone.
    """

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.lock = asyncio.Lock()
        self.waiting = 0

    async def run(self, work: Callable[["Turn"], Awaitable[T]]) -> T:
        async def attempt() -> T:
            with Turn(self) as turn:
                return await work(turn)

        return await self._engine.unless_stopping(attempt)


class Turn(contextlib.ExitStack):
    """One call's right to keep tensors in memory, from `take` to the call's end.

    Whatever drops those tensors is registered with `callback`, and runs before the next turn.
    """

    def __init__(self, staging: Staging) -> None:
        super().__init__()
        self._staging, self._is_taken = staging, False
        self.received_bytes = 0
        self.callback(self._end)

    async def take(self) -> None:
        self._staging.waiting += 1
        try:
            self._is_taken = await self._staging.lock.acquire()
        finally:
            self._staging.waiting -= 1

    def count(self, size: int) -> None:
        """Note bytes that have arrived. The one thread that receives them may call this."""
        self.received_bytes += size

    async def paced(self, field: str, transfer: Awaitable[T]) -> T:
        """Wait for a transfer, and cancel it if it trickles while another call waits."""
        task = asyncio.ensure_future(transfer)
        try:
            while True:
                due = self.received_bytes + limits.PACE_BYTES
                await asyncio.wait([task], timeout=limits.PACE_SECONDS)
                if task.done():
                    return task.result()
                if self._staging.waiting and self.received_bytes < due:
                    pace = f"under {limits.PACE_BYTES} bytes came in {limits.PACE_SECONDS} s"
                    problem = f"{field}: {pace} while another update waited, so nothing changed"
                    raise CallError(ErrorKind.ABORTED, problem)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _end(self) -> None:
        if self._is_taken:
            self._staging.lock.release()
