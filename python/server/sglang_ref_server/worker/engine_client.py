"""The engine as the event loop sees it. Every codec goes through this."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from grpc import StatusCode

from ..engine.events import CacheChange, Cause, Event, Failure, Finish, Started, Update, UsedVersion
from ..engine.load import Suspension
from ..engine.loop import CRASHED, Engine, EngineStoppedError, FatalError
from ..engine.request import Request
from ..engine.scheduler import Scheduler
from ..rpc.service import caller
from . import limits
from .errors import CallError, NoValidToken, invalid, quote
from .generation.pending import PendingRequest
from .telemetry.cache_feed import CacheFeed
from .telemetry.request_log import Observer, Record

T = TypeVar("T")

_HEALTH_TIMEOUT_S = 20.0  # As upstream.
# An engine whose steps take no time would otherwise starve the event loop of the interpreter.
_STEPS_AHEAD = 2
_RELEASED = {"kv_cache": Suspension.KV_RELEASED, "weights": Suspension.WEIGHTS_RELEASED}
_CODES = {
    Cause.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    Cause.NO_MEMORY: StatusCode.RESOURCE_EXHAUSTED,
    Cause.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Cause.NO_VALID_TOKEN: StatusCode.FAILED_PRECONDITION,
    Cause.INTERNAL: StatusCode.INTERNAL,
}


@dataclass(slots=True)
class _Open:
    request: Request
    record: Record
    unfinished: int
    on_started: Callable[[Started], None] | None
    weight_versions: list[str]
    events: asyncio.Queue[Update | Exception] = field(default_factory=asyncio.Queue)
    completing: asyncio.Task[None] | None = None  # While the engine does not know of it yet.
    unread_tokens: int = 0
    is_parked: bool = False


async def wait_for(event: asyncio.Event, timeout_s: float) -> bool:
    if timeout_s > 0:
        with contextlib.suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(event.wait(), timeout_s)
    return False


class Worker:
    def __init__(self, engine: Engine, random_seed: int | None, max_completing: int) -> None:
        self.engine = engine
        self.cache_feed = CacheFeed()
        self.observer: Observer | None = None
        self.stopping = asyncio.Event()
        self.last_output_at = 0.0
        self._random_seed, self._seeds = random_seed, random.Random(random_seed)
        self._open: dict[str, _Open] = {}
        self._max_completing = max_completing
        self._completing: set[asyncio.Task[None]] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        self.holds, self.may_close = 0, asyncio.Event()
        self._deliveries = threading.Semaphore(_STEPS_AHEAD)
        loop = asyncio.get_running_loop()
        self.crashed = False

        def deliver(events: Sequence[Event], changes: Sequence[CacheChange]) -> None:
            self._deliveries.acquire()
            loop.call_soon_threadsafe(self._deliveries.release)
            loop.call_soon_threadsafe(self._dispatch, events, changes)

        engine.start(deliver, crashed=lambda: loop.call_soon_threadsafe(self._on_crash))

    @property
    def open_requests(self) -> int:
        return len(self._open)

    @property
    def completing_requests(self) -> int:
        return len(self._completing)

    def is_open(self, request_id: str) -> bool:
        return request_id in self._open

    def new_seed(self) -> int:
        return self._seeds.getrandbits(64)

    async def run(self, order: PendingRequest) -> AsyncGenerator[Update, None]:
        """Yield updates until every sample has ended. Closing it early aborts the request."""
        call = self._admit(order)
        let_go = self.hold()  # A call outlasts its request until its replies are read.
        try:
            while call.unfinished or not call.events.empty():
                if isinstance(event := await call.events.get(), Exception):
                    raise event
                call.unread_tokens -= len(event.tokens)
                if call.is_parked and call.unread_tokens <= limits.UNREAD_TOKENS // 2:
                    self._park(call, False)
                yield event
        finally:
            let_go()
            if call.unfinished:
                self.engine.post(lambda scheduler: scheduler.abort(call.request))
                self._close(call, "cancelled")

    def hold(self) -> Callable[[], None]:
        """Keep a drain waiting until the result is called."""
        self.holds += 1

        def let_go() -> None:
            self.holds -= 1
            if not self.holds and self.stopping.is_set():
                self.may_close.set()

        return let_go

    async def abort(self, request_id: str) -> bool:
        if (call := self._open.get(request_id)) is None:
            return False
        return self._abort_early(call) or await self.call(lambda own: own.abort(call.request))

    def abort_all(self) -> None:
        for call in list(self._open.values()):
            self._abort_early(call)
        self.engine.post(Scheduler.abort_all)

    async def reset(self) -> None:
        self._seeds = random.Random(self._random_seed)
        await self.call(Scheduler.reset)

    async def flush_cache(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not await self.call(Scheduler.flush_cache):
            if not await wait_for(self._idle, deadline - time.monotonic()):
                return False
        return True

    async def unhealthy_reason(self) -> str | None:
        """Why the worker should get no requests, or None if the engine answers."""
        if self.stopping.is_set():
            return CRASHED if self.crashed else "the server is shutting down"
        try:
            await asyncio.wait_for(self.call(lambda _: None), _HEALTH_TIMEOUT_S)
        except asyncio.TimeoutError:
            return f"the engine has not finished a step in {_HEALTH_TIMEOUT_S:g} s"
        return None

    async def call(self, command: Callable[[Scheduler], T]) -> T:
        """Run a command on the engine's thread, between two steps."""
        try:
            return await asyncio.wrap_future(self.engine.call(command))
        except EngineStoppedError as error:
            raise CallError(StatusCode.UNAVAILABLE, str(error)) from None
        except FatalError:
            raise CallError(StatusCode.UNAVAILABLE, CRASHED) from None

    async def stop(self) -> None:
        await self._idle.wait()
        await asyncio.to_thread(self.engine.stop)

    def _admit(self, order: PendingRequest) -> _Open:
        request = order.request
        if self.stopping.is_set():
            raise CallError(StatusCode.UNAVAILABLE, "the server is shutting down")
        if released := [
            name for name, why in _RELEASED.items() if why in self.engine.load.suspensions
        ]:
            problem = f"the server has released its memory for {' and '.join(released)}"
            raise CallError(StatusCode.UNAVAILABLE, problem)
        if request.request_id in self._open:
            raise invalid("request_id", f"{quote(request.request_id)} is already running")
        if order.complete and len(self._completing) >= self._max_completing:
            problem = f"{self._max_completing} requests wait for a grammar, images or KV"
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, f"the queue is full: {problem}")
        record = Record(self.observer, log_timings=order.log_timings)
        call = self._open[request.request_id] = _Open(
            request, record, request.n, order.on_started, caller().weight_versions
        )
        self._idle.clear()
        if order.complete is None:
            self.engine.post(lambda scheduler: scheduler.add(request))
        else:
            call.completing = asyncio.create_task(self._complete(call, order.complete))
            self._completing.add(call.completing)
            call.completing.add_done_callback(self._completing.discard)
        return call

    async def _complete(self, call: _Open, complete: Callable[[], Awaitable[Request]]) -> None:
        try:
            call.request = await complete()
        except Exception as error:
            call.events.put_nowait(error)
            call.completing = None
            self._close(call, "refused")
        else:
            call.completing = None
            self.engine.post(lambda scheduler: scheduler.add(call.request))

    def _abort_early(self, call: _Open) -> bool:
        if call.completing is None:
            return False
        self._dispatch([Update(call.request, i, Finish("abort")) for i in range(call.unfinished)])
        return True

    def _dispatch(self, events: Sequence[Event], changes: Sequence[CacheChange] = ()) -> None:
        self.last_output_at = time.time()
        if changes:
            self.cache_feed.publish(changes)
        for event in events:
            call = self._open.get(event.request.request_id)
            if call is None or call.request is not event.request:
                continue  # Its caller has left.
            if isinstance(event, Started):
                call.record.started(event.request)
                if call.on_started:
                    call.on_started(event)
            elif isinstance(event, UsedVersion):
                call.weight_versions.append(event.version)
            elif isinstance(event, Failure):
                kind = NoValidToken if event.cause is Cause.NO_VALID_TOKEN else CallError
                call.events.put_nowait(kind(_CODES[event.cause], event.message))
                self._close(call, "failed")
            else:
                call.events.put_nowait(event)
                call.record.updated(event)
                call.unfinished -= event.finish is not None
                call.unread_tokens += len(event.tokens)
                if not call.unfinished:
                    self._close(call)
                elif call.unread_tokens > limits.UNREAD_TOKENS and not call.is_parked:
                    self._park(call, True)

    def _park(self, call: _Open, is_parked: bool) -> None:
        call.is_parked = is_parked
        self.engine.post(lambda scheduler: scheduler.park(call.request, is_parked))

    def _close(self, call: _Open, outcome: str | None = None) -> None:
        if call.completing is not None:
            call.completing.cancel()
        call.unfinished = 0
        call.record.ended(call.request, outcome)
        del self._open[call.request.request_id]
        if not self._open:
            self._idle.set()

    def _on_crash(self) -> None:
        self.crashed = True
        self.stopping.set()
        calls = self._open.values()
        self._dispatch([Failure(call.request, Cause.UNAVAILABLE, CRASHED) for call in calls])
