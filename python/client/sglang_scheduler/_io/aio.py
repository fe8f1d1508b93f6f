"""asyncio I/O: the channel, deadlines, retries and cancellation."""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._calls import tasks
from sglang_scheduler._calls.generate_call import GenerateCall
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Gather, Once, Routine, Sleep, Step
from sglang_scheduler._input.request import Request
from sglang_scheduler._io import channels
from sglang_scheduler._io.aio_leftovers import Leftovers
from sglang_scheduler._io.aio_stream import AsyncStream, cancel, task_is_cancelling
from sglang_scheduler._io.exchange import OpenExchange
from sglang_scheduler._transport import Deadline, Endpoint, Retries
from sglang_scheduler._wire import status
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.rpc import Exchange, Query, Rpc, Series, StreamRpc
from sglang_scheduler.errors import SchedulerError, ServerError
from sglang_scheduler.types import GenerateResult

_T = TypeVar("_T")


class _LoopState:
    """The parts of a connection that gRPC or asyncio tie to one event loop, which owns them."""

    _alive: ClassVar[weakref.WeakSet[_LoopState]] = weakref.WeakSet()

    def __init__(self, endpoint: Endpoint) -> None:
        self._pid = os.getpid()
        if endpoint.http is None:
            self._claim_grpc()
        self.channel = channels.on_this_loop(endpoint)
        self.learning = asyncio.Lock()
        self.calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self.leftovers = Leftovers(self.channel, endpoint.metadata)

    def _claim_grpc(self) -> None:
        # grpc.aio keeps one thread while any channel exists. A fork loses it, and calls then hang.
        if any(each.is_inherited for each in self._alive):
            raise SchedulerError(
                "this process was forked after an asyncio client had connected, which gRPC does "
                'not survive. Start it with multiprocessing\'s "spawn", or fork earlier'
            )
        self._alive.add(self)

    @property
    def is_inherited(self) -> bool:
        """After a fork, the calls are still the parent's."""
        return self._pid != os.getpid()

    async def close(self) -> None:
        if self.is_inherited:
            return
        for call in list(self.calls):  # Older releases of gRPC leave them running.
            cancel(call)
        await self.leftovers.freed()
        await self.channel.close()


class AsyncConnection:
    """Runs one client's calls and routines. Each event loop that uses it gets its own channel.

    A loop runs one `Once` step at a time, and slow functions run in a thread, off the loop. After
    `close`, every call fails with CANCELLED.
    """

    def __init__(self, endpoint: Endpoint, profile: ServerProfile) -> None:
        self._endpoint, self._profile = endpoint, profile
        self.closed = False
        self._loops: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self._closings: list[asyncio.Task[None]] = []
        self._streams: weakref.WeakSet[AsyncStream] = weakref.WeakSet()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has the same settings, and connects by itself."""
        return AsyncConnection, (self._endpoint, self._profile)

    def start(self, request: Request) -> AsyncStream:
        stream = AsyncStream(request, self)
        self._streams.add(stream)
        return stream

    def retries(self, deadline: Deadline) -> Retries:
        return Retries(self._endpoint.max_retries, deadline)

    def leftovers(self) -> Leftovers:
        return self._here().leftovers

    async def prepare(self, request: Request, deadline: Deadline) -> GenerateCall:
        call = await self._run(self._profile.prepare(request), deadline)
        if here := self._loops.get(asyncio.get_running_loop()):
            await here.leftovers.freed(request.request_id)  # That Abort must not hit this call.
        return call

    async def generate(self, request: Request) -> GenerateResult:
        async with self.start(request) as stream:
            return await stream.result()

    async def abort(self, request_id: str, timeout_s: float | None) -> bool:
        streams = [stream for stream in self._streams if stream.request_id == request_id]
        for stream in streams:
            stream._abort_was_sent = True
        others = [each for stream in streams for each in stream._other_ids()]
        known = await self.run(tasks.abort(self._profile, request_id, others), timeout_s)
        for stream in streams:
            stream._end_once_silent(asyncio.get_running_loop().call_later)
        return known

    async def ask(self, make: Callable[[Codec], Query[_T]], timeout_s: float | None) -> _T:
        return await self.run(self._profile.ask(make), timeout_s)

    async def call(self, rpc: Rpc[_T], timeout_s: float | None) -> _T:
        return await self._call(rpc, Deadline(timeout_s))

    async def run(self, routine: Routine[_T], timeout_s: float | None) -> _T:
        return await self._run(routine, Deadline(timeout_s))

    async def once(self, routine: Routine[_T], deadline: Deadline) -> _T:
        async def locked() -> _T:
            async with self._here().learning:
                return await self._run(routine, deadline)

        remaining_s = deadline.remaining_s()
        # Before Python 3.12, asyncio.wait_for drops a cancellation that comes with the result.
        task = asyncio.create_task(locked())
        try:
            done, _ = await asyncio.wait([task], timeout=remaining_s)
        finally:
            task.cancel()
        if not done:
            raise deadline.error()
        return task.result()

    async def follow(
        self, make: Callable[[Codec], StreamRpc[_T]], timeout_s: float | None
    ) -> AsyncGenerator[_T, None]:
        """Yield a streaming call's replies. Closing the generator cancels the call."""
        deadline = Deadline(timeout_s)
        rpc = make(await self._run(self._profile.codec(), deadline))
        call = self.send(rpc.path, rpc.payload, deadline)
        try:
            with self._as_our_errors(call):
                async for reply in call:
                    if (item := rpc.read(reply)) is not None:
                        yield item
        except ServerError as failure:
            raise rpc.explain(failure) from None

    async def close(self) -> None:
        self.closed = True
        if not any(state.is_inherited for state in self._loops.values()):
            for stream in list(self._streams):
                stream._cancel()
        for state in list(self._loops.values()):
            await state.close()

    def _here(self) -> _LoopState:
        """Return the running loop's state. A new loop closes what finished ones have left."""
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            self._loops[loop] = _LoopState(self._endpoint)
            finished = [self._loops.pop(each) for each in list(self._loops) if each.is_closed()]
            self._closings = [loop.create_task(each.close()) for each in finished]
        return self._loops[loop]

    async def _run(self, routine: Routine[_T], deadline: Deadline) -> _T:
        try:
            step = next(routine)
            while True:
                try:
                    result = await self._step(step, deadline)
                except SchedulerError as error:
                    step = routine.throw(error)
                else:
                    step = routine.send(result)
        except StopIteration as done:
            value: _T = done.value
            return value

    async def _step(self, step: Step, deadline: Deadline) -> Any:
        if isinstance(step, Rpc):
            return await self._call(step, deadline)
        if isinstance(step, Series):
            return step.combine(*[await self._call(rpc, deadline) for rpc in step.rpcs])
        if isinstance(step, Exchange):
            return await self._exchange(step, deadline)
        if isinstance(step, Request):
            return await self.generate(step)
        if isinstance(step, Once):
            return await self.once(step.routine, deadline)
        if isinstance(step, Gather):
            return await self._gather(step, deadline)
        if isinstance(step, Sleep):
            return await asyncio.sleep(step.seconds)
        return await asyncio.to_thread(step)

    async def _gather(self, step: Gather, deadline: Deadline) -> list[Any]:
        results: list[Any] = [None] * len(step.routines)
        remaining = enumerate(step.routines)

        async def work() -> None:
            for index, routine in remaining:
                try:
                    results[index] = await self._run(routine, deadline)
                except Exception as error:
                    results[index] = error
                step.on_done()

        workers = [asyncio.create_task(work()) for _ in step.routines[: step.concurrency]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return results

    async def _call(self, rpc: Rpc[_T], deadline: Deadline) -> _T:
        retries = Retries(self._endpoint.max_retries * rpc.retries, deadline)
        while True:
            call = self.send(rpc.path, rpc.payload, deadline)
            replies, size = [], 0
            try:
                with self._as_our_errors(call):
                    async for reply in call:
                        rpc.check_size(size := size + len(reply))
                        replies.append(reply)
            except ServerError as failure:
                if replies or (pause_s := retries.pause_s(failure)) is None:
                    return rpc.on_error(failure)
                await asyncio.sleep(pause_s)
            else:
                return rpc.decode(replies)

    async def _exchange(self, exchange: Exchange[_T], deadline: Deadline) -> _T:
        """Use a blocking channel, as grpc.aio can lose the status of a call refused mid-write."""
        if self.closed:
            raise _transport.closed_error()
        timeout_s, channel = deadline.remaining_s(), channels.blocking(self._endpoint)
        call = OpenExchange(exchange, channel, self._endpoint.metadata, timeout_s)
        self._here().calls.add(call)
        thread = ThreadPoolExecutor(1)  # A group's calls wait for each other, so none may queue.
        try:
            return await asyncio.wrap_future(thread.submit(call.finish))
        finally:
            call.cancel()
            thread.submit(channel.close)
            thread.shutdown(wait=False)

    @contextlib.contextmanager
    def _as_our_errors(self, call: Any) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise status.from_status(error.code(), error.details()) from None
        except asyncio.CancelledError:
            if not self.closed or task_is_cancelling():
                raise
            raise _transport.closed_error() from None
        finally:
            call.cancel()

    def send(
        self, path: str, payload: bytes, deadline: Deadline, metadata: tuple[Any, ...] = ()
    ) -> Any:
        if self.closed:
            raise _transport.closed_error()
        here = self._here()
        # On the wire a unary call is a stream of one reply, so one kind of call serves for all.
        method, metadata = here.channel.unary_stream(path), self._endpoint.metadata + metadata
        call = method(payload, timeout=deadline.remaining_s(), metadata=metadata)
        here.calls.add(call)
        return call
