"""Frees the work that cancelled streams leave on a server, from an event loop."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import grpc

from sglang_scheduler._input.request import Request
from sglang_scheduler._transport import ABORT_GRACE_S, Deadline
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError


class Leftovers:
    """Sends those calls in tasks of their own, as the task that left may have been cancelled.

    It belongs to the loop that made it, but any thread may call `free`.
    """

    def __init__(self, channel: Any, metadata: tuple[Any, ...]) -> None:
        self._channel, self._metadata = channel, metadata
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[Future[None], str] = {}  # Each has its request's id.

    def free(self, calls: Sequence[Rpc[bool]], request: Request) -> None:
        if self._loop.is_closed():
            return
        job = asyncio.run_coroutine_threadsafe(self._send(calls, request.metadata), self._loop)
        self._jobs[job] = request.request_id
        job.add_done_callback(self._jobs.pop)

    async def freed(self, request_id: str | None = None) -> None:
        """Wait for the calls that have been asked for so far, for this request or for all."""
        jobs = [job for job, owner in self._jobs.copy().items() if request_id in (None, owner)]
        if jobs and self._loop is asyncio.get_running_loop():
            await asyncio.wait(list(map(asyncio.wrap_future, jobs)))

    async def _send(self, calls: Sequence[Rpc[bool]], metadata: tuple[Any, ...]) -> None:
        """The caller has left, so a failure has nobody to go to."""
        deadline, metadata = Deadline(ABORT_GRACE_S), self._metadata + metadata
        with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError, ServerError):
            for rpc in calls:
                method = self._channel.unary_unary(rpc.path)
                await method(rpc.payload, timeout=deadline.remaining_s(), metadata=metadata)
