"""An HTTP server as a blocking gRPC channel, as far as the connections use one.

A blocking httpx call can be neither left in flight nor cancelled from another thread. So, as in
gRPC, one thread does the I/O of all of a channel's calls.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import queue
import threading
import weakref
from collections.abc import Callable
from functools import partial

import httpx2
from grpc import StatusCode

from sglang_scheduler._io.http import aio
from sglang_scheduler._io.http.transfer import (
    Arrival,
    Failure,
    Metadata,
    Transfer,
    build_request,
    call_soon,
)
from sglang_scheduler._transport import ABORT_GRACE_S, HttpTarget


class Channel:
    """Starts calls from any thread. Each process that uses it gets its own thread and sockets."""

    def __init__(self, target: HttpTarget) -> None:
        self._target = target
        self._is_closed = False
        self._threads: dict[int, _IoThread] = {}  # A forked child leaves its parent's alone.
        weakref.finalize(self, _stop, self._threads).atexit = False

    def unary_stream(self, route: str) -> Callable[..., Call]:
        return partial(self._call, route)

    def close(self) -> None:
        self._is_closed = True
        if thread := _stop(self._threads):
            thread.has_stopped.wait(ABORT_GRACE_S)

    def _call(
        self, route: str, payload: bytes, *, timeout: float | None, metadata: Metadata
    ) -> Call:
        request = build_request(self._target.url, route, payload, metadata)
        if (pid := os.getpid()) not in self._threads and not self._is_closed:
            # A lock could be held at a fork. Of two threads that come here, one stops its own.
            new = _IoThread(self._target)
            if self._threads.setdefault(pid, new) is not new or self._is_closed:
                new.stop()
        if self._is_closed:
            raise ValueError("the channel is closed")
        return Call(self._threads[pid], request, timeout)


def _stop(threads: dict[int, _IoThread]) -> _IoThread | None:
    if thread := threads.get(os.getpid()):
        thread.stop()
    return thread


class _IoThread:
    """An event loop with an asyncio channel. Any thread of its process may give it work."""

    def __init__(self, target: HttpTarget) -> None:
        self.pid = os.getpid()
        self.is_stopping = False
        self.has_stopped = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        # The task is the loop's first work, so the channel exists before any call reaches it.
        self._main = self._loop.create_task(self._serve(target))
        threading.Thread(target=self._run, name="sglang-scheduler-http", daemon=True).start()

    def start(self, transfer: Transfer) -> None:
        self._loop.call_soon_threadsafe(self._start, transfer)

    def soon(self, function: Callable[[], object]) -> None:
        if self.pid == os.getpid():
            call_soon(self._loop, function)

    def stop(self) -> None:
        self.is_stopping = True
        self.soon(self._stopping.set)

    def _start(self, transfer: Transfer) -> None:
        if self._stopping.is_set():
            transfer.cancel()
        else:
            self._channel.start(transfer)

    async def _serve(self, target: HttpTarget) -> None:
        self._channel = aio.Channel(target)
        await self._stopping.wait()
        await self._channel.close()
        await self._loop.shutdown_asyncgens()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._main)
        finally:
            self._loop.close()
            self.has_stopped.set()


class Call:
    """Yields a transfer's replies to one thread. Any thread may cancel it, as dropping it does."""

    def __init__(self, thread: _IoThread, request: httpx2.Request, timeout_s: float | None) -> None:
        self._thread = thread
        self._arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._end: concurrent.futures.Future[Failure | None] = concurrent.futures.Future()
        self._is_cancelled = False
        self._transfer = Transfer(request, timeout_s, partial(_deliver, self._arrivals, self._end))
        try:
            thread.start(self._transfer)
        except RuntimeError:
            raise ValueError("the channel is closed") from None
        if thread.is_stopping:  # The loop may never come to it.
            self.cancel()

    def __del__(self) -> None:
        if not self._transfer.has_ended:
            self._thread.soon(self._transfer.cancel)

    def __iter__(self) -> Call:
        return self

    def __next__(self) -> bytes:
        if self._thread.pid != os.getpid():
            raise Failure(
                StatusCode.CANCELLED, "a stream must be read by the process that began it"
            )
        arrival = None if self._is_cancelled else self._arrivals.get()
        if self._is_cancelled:
            raise Failure(StatusCode.CANCELLED, "the call was cancelled")
        if isinstance(arrival, bytes):
            self._transfer.took(arrival)
            return arrival
        self._arrivals.put(arrival)  # A later read finds the same end.
        raise StopIteration if arrival is None else Failure(*arrival.args)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._arrivals.put(None)
        self.__del__()

    def trailing_metadata(self) -> Metadata:
        return ()

    # With the rest, a call of one reply is also a future, as an `Exchange` needs.

    def add_done_callback(self, callback: Callable[[object], object]) -> None:
        self._end.add_done_callback(callback)

    def done(self) -> bool:
        return self._end.done()

    def code(self) -> StatusCode:
        failure = self._end.result()
        return StatusCode.OK if failure is None else failure.code()

    def result(self) -> bytes:
        return b"".join(self)


def _deliver(
    arrivals: queue.SimpleQueue[Arrival],
    end: concurrent.futures.Future[Failure | None],
    arrival: Arrival,
) -> None:
    if not isinstance(arrival, bytes):
        end.set_result(arrival)
    arrivals.put(arrival)
