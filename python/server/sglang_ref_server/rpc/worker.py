"""The engine as the event loop sees it. Every codec goes through this."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpc import StatusCode

from ..engine.events import Cause, Event, Failure, Update
from ..engine.loop import Engine
from ..engine.request import Request
from ..engine.scheduler import Scheduler
from .errors import CallError, invalid, quote

T = TypeVar("T")

_HEALTH_TIMEOUT_S = 20.0  # As upstream.
_CRASHED = "the engine crashed"
_CODES = {
    Cause.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    Cause.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Cause.INTERNAL: StatusCode.INTERNAL,
}


@dataclass(slots=True)
class _Open:
    request: Request
    unfinished: int
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)


async def _wait(event: asyncio.Event, timeout_s: float) -> bool:
    if timeout_s > 0:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(event.wait(), timeout_s)
    return False


class Worker:
    def __init__(self, engine: Engine, random_seed: int | None) -> None:
        self.engine = engine
        self.stopping = asyncio.Event()
        self.last_output_at = 0.0
        self._seeds = random.Random(random_seed)
        self._open: dict[str, _Open] = {}
        self._idle = asyncio.Event()
        self._idle.set()
        self._readers = 0  # Calls outlast their requests until their replies are read.
        self._may_close = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._crash: asyncio.Future[Any] = loop.create_future()
        engine.start(
            deliver=lambda events: loop.call_soon_threadsafe(self._dispatch, events),
            crashed=lambda: loop.call_soon_threadsafe(self._on_crash),
        )

    @property
    def crashed(self) -> bool:
        return self._crash.done()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def new_seed(self) -> int:
        return self._seeds.getrandbits(64)

    async def run(self, request: Request) -> AsyncGenerator[Update, None]:
        """Yield updates until every sample has ended. Closing it early aborts the request."""
        if self.stopping.is_set():
            raise CallError(StatusCode.UNAVAILABLE, "the server is shutting down")
        if request.request_id in self._open:
            raise invalid("request_id", f"{quote(request.request_id)} is already running")
        call = self._open[request.request_id] = _Open(request, request.n)
        self._idle.clear()
        self._readers += 1
        self.engine.call(lambda scheduler: scheduler.add(request))
        try:
            while call.unfinished or not call.events.empty():
                event = await call.events.get()
                if isinstance(event, Failure):
                    raise CallError(_CODES[event.cause], event.message)
                yield event
        finally:
            self._readers -= 1
            if not self._readers and self.stopping.is_set():
                self._may_close.set()
            if call.unfinished:
                self.engine.call(lambda scheduler: scheduler.abort(request))
                self._close(call)

    async def abort(self, request_id: str) -> bool:
        call = self._open.get(request_id)
        return call is not None and await self.call(lambda engine: engine.abort(call.request))

    def abort_all(self) -> None:
        """Cut a drain short."""
        self.engine.call(Scheduler.abort_all)
        self._may_close.set()

    async def flush_cache(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not await self.call(Scheduler.flush_cache):
            if not await _wait(self._idle, deadline - time.monotonic()):
                return False
        return True

    async def complaint(self) -> str | None:
        """Why the worker should get no requests, or None if the engine answers."""
        if self.stopping.is_set():
            return _CRASHED if self.crashed else "the server is shutting down"
        try:
            await asyncio.wait_for(self.call(lambda _: None), _HEALTH_TIMEOUT_S)
        except asyncio.TimeoutError:
            return f"the engine has not finished a step in {_HEALTH_TIMEOUT_S:g} s"
        return None

    async def call(self, command: Callable[[Scheduler], T]) -> T:
        """Run a command on the engine's thread, between two steps."""
        result = asyncio.wrap_future(self.engine.call(command))
        await asyncio.wait([result, self._crash], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise CallError(StatusCode.UNAVAILABLE, _CRASHED)
        return result.result()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, abort those that outlast the timeout, and stop the engine."""
        self.stopping.set()
        if self._readers and not await _wait(self._may_close, timeout_s):
            self.abort_all()
        await self._idle.wait()
        await asyncio.to_thread(self.engine.stop)

    def _dispatch(self, events: list[Event]) -> None:
        self.last_output_at = time.time()
        for event in events:
            call = self._open.get(event.request.request_id)
            if call is None or call.request is not event.request:
                continue  # Its caller has left.
            call.events.put_nowait(event)
            if isinstance(event, Failure):
                call.unfinished = 0
            elif event.finish is not None:
                call.unfinished -= 1
            if not call.unfinished:
                self._close(call)

    def _close(self, call: _Open) -> None:
        del self._open[call.request.request_id]
        if not self._open:
            self._idle.set()

    def _on_crash(self) -> None:
        self._crash.set_result(None)
        self.stopping.set()
        calls = self._open.values()
        self._dispatch([Failure(call.request, Cause.UNAVAILABLE, _CRASHED) for call in calls])
