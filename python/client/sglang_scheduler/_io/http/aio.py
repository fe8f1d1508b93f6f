"""An HTTP server as a channel of `grpc.aio`, as far as the connections use one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

import httpx2

from sglang_scheduler._io.http.pool import Pool
from sglang_scheduler._io.http.transfer import Arrival, Metadata, Transfer, build_request
from sglang_scheduler._transport import HttpTarget


class Channel:
    """Runs each transfer in a task of its own. It belongs to the loop that made it."""

    def __init__(self, target: HttpTarget) -> None:
        self._url, self._pool = target.url, Pool(target)
        self._loop = asyncio.get_running_loop()
        self._running: dict[asyncio.Task[None], Transfer] = {}

    def unary_stream(self, route: str) -> Callable[..., Call]:
        return partial(self._call, route)

    def start(self, transfer: Transfer) -> None:
        task = self._loop.create_task(transfer.run(self._pool))
        self._running[task] = transfer
        task.add_done_callback(lambda task: self._running.pop(task).cancel())

    async def close(self) -> None:
        if self._loop is not asyncio.get_running_loop():
            return  # Only its own loop can close a socket, and `asyncio.run` does so as it ends.
        for transfer in self._running.values():
            transfer.cancel()
        if self._running:
            await asyncio.wait(self._running)
        await self._pool.close()

    def _call(
        self, route: str, payload: bytes, *, timeout: float | None, metadata: Metadata
    ) -> Call:
        call = Call(build_request(self._url, route, payload, metadata), timeout)
        self.start(call.transfer)
        return call


class Call:
    """Yields a transfer's replies to one task. Once cancelled, it raises CancelledError."""

    def __init__(self, request: httpx2.Request, timeout_s: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[Arrival] = asyncio.Queue()
        self._is_cancelled = False
        self.transfer = Transfer(request, timeout_s, self._arrivals.put_nowait)

    def __aiter__(self) -> Call:
        return self

    async def __anext__(self) -> bytes:
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("the call belongs to another event loop")
        arrival = None if self._is_cancelled else await self._arrivals.get()
        if self._is_cancelled:
            raise asyncio.CancelledError
        if isinstance(arrival, bytes):
            self.transfer.took(arrival)
            return arrival
        self._arrivals.put_nowait(arrival)  # A later read finds the same end.
        raise arrival or StopAsyncIteration

    def done(self) -> bool:
        return self.transfer.has_ended

    def cancel(self) -> None:
        self._is_cancelled = True
        self.transfer.cancel()

    async def trailing_metadata(self) -> Metadata:
        return ()
