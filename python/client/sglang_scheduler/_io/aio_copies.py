"""Several calls on an event loop, read as one."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from sglang_scheduler._transport import READ_AHEAD


class Copies:
    """Yields each call's replies with its index, as they come. It belongs to the loop that made it.

    Each call has a task until it ends, and the first failure cancels the others.
    """

    def __init__(self, calls: Sequence[Any]) -> None:
        self._calls, self._open = calls, len(calls)
        self._loop = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[tuple[int, bytes] | asyncio.Task[None]] = asyncio.Queue()
        self._room = asyncio.Semaphore(READ_AHEAD * len(calls))
        self._tasks = [self._loop.create_task(self._forward(*each)) for each in enumerate(calls)]
        for task in self._tasks:
            task.add_done_callback(partial(_report, self._arrivals))
        self.trailing_metadata = calls[0].trailing_metadata

    def __aiter__(self) -> Copies:
        return self

    async def __anext__(self) -> tuple[int, bytes]:
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("the calls belong to another event loop")
        while self._open:
            arrival = await self._arrivals.get()
            if isinstance(arrival, tuple):
                self._room.release()
                return arrival
            self._open -= 1
            if arrival.cancelled() or arrival.exception():
                self.cancel()
                arrival.result()
        raise StopAsyncIteration

    def done(self) -> bool:
        return all(task.done() for task in self._tasks)

    def cancel(self) -> None:
        for each in (*self._calls, *self._tasks):
            each.cancel()

    async def _forward(self, index: int, call: Any) -> None:
        async for reply in call:
            self._arrivals.put_nowait((index, reply))
            await self._room.acquire()  # A slow reader holds the server back.


def _report(arrivals: asyncio.Queue[Any], task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        task.exception()  # Only the first failure is raised, and asyncio would log the others.
    arrivals.put_nowait(task)
