"""The engine as the event loop sees it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import lru_cache, partial
from typing import TypeVar

from ..cancellation import Cancellation
from ..engine.events import (
    CacheChange,
    Cause,
    Decoded,
    Event,
    Failure,
    Finish,
    Started,
    Token,
    Update,
    UsedVersion,
)
from ..engine.load import Load, Suspension
from ..engine.loop import CRASHED, Engine, EngineStoppedError, FatalError
from ..engine.request import Request
from ..engine.scheduler import Scheduler
from .backlog import Backlog
from .calls import OpenCall, OpenCalls, Submission
from .drain import Drain
from .errors import CallError, ErrorKind, error_of
from .generation.pending import PendingRequest
from .pacing import Pacer
from .telemetry.cache_feed import CacheFeed
from .telemetry.request_log import Observer, RequestLog
from .timeouts import is_set_within, within

T = TypeVar("T")

SHUTTING_DOWN = "the server is shutting down"

_HEALTH_TIMEOUT_S = 20.0  # SGLang waits as long.
_SHARED_TOKENS = 8192  # Outputs share the commonest tokens' objects, which spares the collector.
_RELEASED = {"kv_cache": Suspension.KV_RELEASED, "weights": Suspension.WEIGHTS_RELEASED}


class EngineClient:
    """Starts the engine, sends it requests and commands, and routes its events to their calls.

    It belongs to the event loop, and is the only bridge to the engine's thread.
    """

    def __init__(self, core: Engine, calls: OpenCalls, drain: Drain) -> None:
        self.core = core
        self.cache_feed = CacheFeed()
        self.observer: Observer | None = None
        self.on_cache_change: Callable[[], None] | None = None
        self.crashed = False
        self.last_output_at = 0.0
        self.open_requests = 0
        self._calls, self._drain, self._pacer = calls, drain, Pacer()
        self._plain_token = lru_cache(_SHARED_TOKENS)(Token)
        self._by_request: dict[Request, OpenCall] = {}  # Ids may repeat, so events need this.
        self._preparing: set[asyncio.Task[None]] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        loop = asyncio.get_running_loop()

        def deliver(events: Sequence[Event], changes: Sequence[CacheChange]) -> None:
            self._pacer.wait_for_loop()
            loop.call_soon_threadsafe(self._receive, events, changes)

        core.start(deliver, crashed=lambda: loop.call_soon_threadsafe(self._on_crash))

    @property
    def load(self) -> Load:
        return self.core.load

    @property
    def preparing_requests(self) -> int:
        return len(self._preparing)

    async def run(self, call: OpenCall, pending: PendingRequest) -> AsyncGenerator[Update, None]:
        """Yield updates until every sample has ended. Closing it early aborts the request."""
        submission = self._admit(call, pending)
        end_delay = self._drain.delay()  # A drain waits until the replies are read.
        backlog, goes_on = submission.backlog, False
        try:
            while (update := backlog.take()) or backlog.is_open:
                if update is None:
                    await backlog.arrival()
                else:
                    goes_on = pending.outlives_caller
                    yield update
        finally:
            end_delay()
            if submission.unfinished:
                if goes_on:
                    self._park(submission.request, False)
                else:
                    self.core.post(lambda scheduler: scheduler.cancel(submission.request))
                self._close(call, submission, "cancelled")
            self._pacer.caught_up(backlog)

    async def abort(self, calls: Sequence[OpenCall]) -> bool:
        """Return whether a call had a request that was still being prepared or computed."""
        submissions = [call.submission for call in calls if call.submission]
        requests = [each.request for each in submissions if not self._abort_preparing(each)]

        def abort(scheduler: Scheduler) -> int:
            return sum(map(scheduler.abort, requests))

        try:
            return bool(requests and await self.call(abort)) or len(requests) < len(submissions)
        except asyncio.CancelledError:  # An abort stands, although its caller did not wait for it.
            self.core.post(abort)
            raise

    def abort_all(self, where: Callable[[Request], bool]) -> None:
        for call in self._calls:
            if call.submission is not None and where(call.submission.request):
                self._abort_preparing(call.submission)
        self.core.post(lambda scheduler: scheduler.abort_all(where))
        self._pacer.hurry()

    async def flush_cache(self, timeout_s: float, save: Callable[[], Awaitable[None]]) -> bool:
        deadline = time.monotonic() + timeout_s
        while True:
            await save()
            if await self.call(Scheduler.flush_cache):
                return True
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not await is_set_within(left_s, self._idle):
                return False

    async def unhealthy_reason(self) -> str | None:
        if self._drain.begun.is_set():
            return self._why_stopping
        try:
            await within(_HEALTH_TIMEOUT_S, self.call(lambda _: None))
        except asyncio.TimeoutError:
            return f"the engine has not finished a step in {_HEALTH_TIMEOUT_S:g} s"
        return None

    async def call(self, command: Callable[[Scheduler], T]) -> T:
        """Run a command on the engine's thread, between two steps. Its exception is raised here.

        Cancelling the call withdraws the command. If that has begun, it stops at its next
        `stop_if_cancelled`, and the call waits until then.
        """
        cancellation = Cancellation()
        sent = self.core.call(lambda scheduler: cancellation.run(partial(command, scheduler)))
        self._pacer.hurry()
        outcome = asyncio.wrap_future(sent)
        try:
            await asyncio.wait([outcome])
            return outcome.result()
        except asyncio.CancelledError:
            cancellation.cancel()
            if not sent.cancel():
                await asyncio.gather(outcome, return_exceptions=True)
            raise
        except EngineStoppedError as error:
            raise CallError(ErrorKind.UNAVAILABLE, str(error)) from None
        except FatalError:
            raise CallError(ErrorKind.UNAVAILABLE, CRASHED) from None

    async def unless_stopping(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run slow work that no drain waits for. It is cancelled once the worker is stopping."""
        if not self._drain.begun.is_set():
            task = asyncio.ensure_future(work())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            stopping = asyncio.create_task(self._drain.begun.wait())
            try:
                await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
            finally:
                task.cancel()
                stopping.cancel()
            if task.done():
                return task.result()
        raise CallError(ErrorKind.UNAVAILABLE, self._why_stopping)

    @property
    def _why_stopping(self) -> str:
        return CRASHED if self.crashed else SHUTTING_DOWN

    async def stop(self) -> None:
        await self._idle.wait()
        await asyncio.to_thread(self.core.stop)

    def _admit(self, call: OpenCall, pending: PendingRequest) -> Submission:
        if self._drain.begun.is_set():
            raise CallError(ErrorKind.UNAVAILABLE, SHUTTING_DOWN)
        if released := [part for part, why in _RELEASED.items() if why in self.load.suspensions]:
            problem = f"the server has released its memory for {' and '.join(released)}"
            raise CallError(ErrorKind.UNAVAILABLE, problem)
        most_preparing = self.load.limits.max_queued + self.load.limits.max_running
        if pending.prepare and len(self._preparing) >= most_preparing:
            problem = f"{most_preparing} requests wait for a grammar, images or KV"
            raise CallError(ErrorKind.EXHAUSTED, f"the queue is full: {problem}")
        request, log = pending.request, RequestLog(self.observer, log_timings=pending.log_timings)
        # A wait, such as a rule, has to see each update in its turn.
        makes_streaks = call.takes_streaks and not call.waits
        backlog = Backlog(self._park, self._pacer, makes_streaks=makes_streaks)
        submission = Submission(request, log, backlog, request.n, pending.on_started)
        call.submission = submission
        self._by_request[request] = call
        self.open_requests += 1
        self._idle.clear()
        if pending.prepare is None:
            self.core.post(lambda scheduler: scheduler.add(request))
        else:
            task = asyncio.create_task(self._prepare(call, submission, pending.prepare))
            submission.preparing = task
            self._preparing.add(task)
            task.add_done_callback(self._preparing.discard)
        return submission

    async def _prepare(
        self, call: OpenCall, submission: Submission, prepare: Callable[[], Awaitable[Request]]
    ) -> None:
        try:
            request = await prepare()
        except Exception as error:
            submission.preparing = None
            if submission.unfinished:  # Cleaning up after a cancellation may fail too.
                self._close(call, submission, "refused", error)
        else:
            if self._by_request.pop(submission.request, None) is None:
                return  # The call ended, and its step finished in spite of the cancellation.
            self._by_request[request] = call
            submission.request, submission.preparing = request, None
            self.core.post(lambda scheduler: scheduler.add(request))

    def _abort_preparing(self, submission: Submission) -> bool:
        if submission.preparing is None:
            return False
        request = submission.request
        self._dispatch([Update(request, index, Finish("abort")) for index in range(request.n)])
        return True

    def _receive(self, events: Sequence[Event], changes: Sequence[CacheChange]) -> None:
        try:
            if changes:
                self.cache_feed.publish(changes)
                if self.on_cache_change:
                    self.on_cache_change()
            self._dispatch(events)
        finally:
            self._pacer.dispatched()

    def _dispatch(self, events: Sequence[Event]) -> None:
        self.last_output_at = time.time()
        find = self._by_request.get
        for event in events:
            if isinstance(event, Decoded):
                self._dispatch_tokens(event)
                continue
            call = find(event.request)
            if call is None or (submission := call.submission) is None:
                continue  # The request's caller has left.
            if isinstance(event, Update):
                submission.backlog.add(event)
                submission.log.updated(event)
                if event.finish is not None:
                    submission.unfinished -= 1
                    if not submission.unfinished:
                        self._close(call, submission)
            elif isinstance(event, Started):
                submission.log.started(event.request)
                if submission.on_started:
                    submission.on_started(event)
            elif isinstance(event, UsedVersion):
                call.context.weight_versions.append(event.version)
            else:
                self._close(call, submission, "failed", error_of(event))

    def _dispatch_tokens(self, step: Decoded) -> None:
        calls = map(self._by_request.get, step.requests)
        tokens = map(self._plain_token, step.token_ids)
        for call, index, token in zip(calls, step.indexes, tokens, strict=True):
            if call is not None and (submission := call.submission) is not None:
                submission.backlog.add_token(index, token)
                submission.log.gained(index, 1)

    def _park(self, request: Request, is_parked: bool) -> None:
        self.core.post(lambda scheduler: scheduler.park(request, is_parked))

    def _close(
        self,
        call: OpenCall,
        submission: Submission,
        outcome: str | None = None,
        error: Exception | None = None,
    ) -> None:
        if submission.preparing is not None:
            submission.preparing.cancel()
            # A cancelled task keeps its frames. With this link they would form a cycle, which
            # would keep the request's grammar or images until the next full collection.
            submission.preparing = None
        submission.unfinished = 0
        submission.backlog.close(error)
        del self._by_request[submission.request]
        submission.log.ended(submission.request, outcome)
        self._calls.end_submission(call)
        self.open_requests -= 1
        if not self.open_requests:
            self._idle.set()

    def _on_crash(self) -> None:
        self.crashed = True
        self._drain.begun.set()
        requests = [call.submission.request for call in self._calls if call.submission]
        self._dispatch([Failure(request, Cause.UNAVAILABLE, CRASHED) for request in requests])
