"""Blocking I/O: the channel, deadlines, retries and cancellation."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._calls import tasks
from sglang_scheduler._calls.generate_call import GenerateCall
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Gather, Once, Routine, Sleep, Step, run_blocking
from sglang_scheduler._input.request import Request
from sglang_scheduler._io import channels
from sglang_scheduler._io.exchange import OpenExchange
from sglang_scheduler._io.stream import BaseStream
from sglang_scheduler._io.sync_copies import Copies
from sglang_scheduler._io.sync_leftovers import Leftovers
from sglang_scheduler._transport import Deadline, Endpoint, Retries
from sglang_scheduler._wire import status
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.rpc import Exchange, Query, Rpc, Series, StreamRpc
from sglang_scheduler.errors import ServerError
from sglang_scheduler.types import Completion, Delta, GenerateResult

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")


class Stream(BaseStream):
    """The events of one request, for one reader. Leaving a `with` block aborts the request."""

    def __init__(
        self,
        call: GenerateCall,
        send: Callable[[str, bytes], Any],
        retries: Retries,
        leftovers: Leftovers,
    ) -> None:
        super().__init__(call.request)
        self._open, self._retries, self._leftovers = send, retries, leftovers
        self._send(call)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta | Completion:
        while not self._events:
            if self._outcome is not None:
                self._result()
                raise StopIteration
            self._awaited = object()
            try:
                self._on_message(next(self._replies))
            except StopIteration:
                self._on_end(None, self._replies.trailing_metadata())
            except grpc.RpcError as error:
                self._on_failure(status.from_status(error.code(), error.details()))
        return self._events.popleft()

    def _on_failure(self, error: ServerError) -> None:
        if self._gets_round(error):
            return
        if (pause_s := self._pause_before_retry(error, self._retries)) is None:
            self._on_end(error)
            return
        time.sleep(pause_s)
        self._send(self._call)

    def _send(self, call: GenerateCall) -> None:
        # If one cannot be sent, gRPC cancels the earlier ones as they are dropped.
        calls = [self._open(rpc.path, rpc.payload) for rpc in call.rpcs]
        self._replies: Any = calls[0] if len(calls) == 1 else Copies(calls)
        self._begin(call, self._replies.cancel)
        if self._aborted:
            self._replies.cancel()

    def _call_later(self, delay_s: float, function: Callable[[], None]) -> None:
        _call_later(delay_s, function)

    def result(self) -> GenerateResult:
        """Read to the end, and return what `generate` would."""
        for _ in self:
            pass
        return self._result()

    def close(self) -> None:
        """Abort the request, from any thread. Unfinished samples end with the reason "abort"."""
        self._abort()
        self._leftovers.wait(self.request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _call_later(delay_s: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(delay_s, function)
    timer.daemon = True
    timer.start()


class Connection:
    """Runs one client's calls and routines, each in its caller's thread. Threads may share it.

    At most one `Once` step runs at a time. After `close`, every call fails with CANCELLED.
    """

    def __init__(self, endpoint: Endpoint, profile: ServerProfile) -> None:
        self._endpoint, self._profile = endpoint, profile
        self._channel = channels.blocking(endpoint)
        self._closed = False
        self._learning = threading.Lock()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._streams_lock = threading.Lock()
        self._leftovers = Leftovers()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has the same settings, and connects by itself."""
        return Connection, (self._endpoint, self._profile)

    def start(self, request: Request) -> Stream:
        deadline = Deadline(request.timeout_s)
        call = self._run(self._profile.prepare(request), deadline)
        send = partial(self._send, deadline=deadline, metadata=request.metadata)
        self._leftovers.wait(request.request_id)  # An earlier stream's Abort must not hit this one.
        stream = Stream(call, send, Retries(self._endpoint.max_retries, deadline), self._leftovers)
        if call.leftovers:
            free = self._leftovers.freer(self._send, call.leftovers, request)
            stream._on_leaving(free, at_exit=True)
        with self._streams_lock:
            self._streams.add(stream)
        return stream

    def generate(self, request: Request) -> GenerateResult:
        with self.start(request) as stream:
            return stream.result()

    def abort(self, request_id: str, timeout_s: float | None) -> bool:
        with self._streams_lock:
            streams = [stream for stream in self._streams if stream.request_id == request_id]
        for stream in streams:
            stream._abort_was_sent = True
        others = [each for stream in streams for each in stream._other_ids()]
        known = self.run(tasks.abort(self._profile, request_id, others), timeout_s)
        for stream in streams:
            stream._end_once_silent(_call_later)
        return known

    def ask(self, make: Callable[[Codec], Query[_T]], timeout_s: float | None) -> _T:
        return self.run(self._profile.ask(make), timeout_s)

    def call(self, rpc: Rpc[_T], timeout_s: float | None) -> _T:
        return self._call(rpc, Deadline(timeout_s))

    def run(self, routine: Routine[_T], timeout_s: float | None) -> _T:
        return self._run(routine, Deadline(timeout_s))

    def once(self, routine: Routine[_T], deadline: Deadline) -> _T:
        if not self._learning.acquire(timeout=deadline.remaining_s() or -1):
            raise deadline.error()
        try:
            return self._run(routine, deadline)
        finally:
            self._learning.release()

    def follow(
        self, make: Callable[[Codec], StreamRpc[_T]], timeout_s: float | None
    ) -> Generator[_T, None, None]:
        """Yield a streaming call's replies. Closing the generator cancels the call."""
        deadline = Deadline(timeout_s)
        rpc = make(self._run(self._profile.codec(), deadline))
        call = self._send(rpc.path, rpc.payload, deadline)
        try:
            yield from (item for item in map(rpc.read, call) if item is not None)
            return
        except grpc.RpcError as error:
            failure = status.from_status(error.code(), error.details())
        finally:
            call.cancel()
        raise rpc.explain(failure)

    def close(self) -> None:
        self._closed = True
        with self._streams_lock:
            streams = list(self._streams)
        for stream in streams:
            stream._cancel()
        self._leftovers.wait()
        self._channel.close()

    def _run(self, routine: Routine[_T], deadline: Deadline) -> _T:
        return run_blocking(routine, lambda step: self._step(step, deadline))

    def _step(self, step: Step, deadline: Deadline) -> Any:
        if isinstance(step, Rpc):
            return self._call(step, deadline)
        if isinstance(step, Series):
            return step.combine(*[self._call(rpc, deadline) for rpc in step.rpcs])
        if isinstance(step, Exchange):
            return self._exchange(step, deadline)
        if isinstance(step, Request):
            return self.generate(step)
        if isinstance(step, Once):
            return self.once(step.routine, deadline)
        if isinstance(step, Gather):
            return self._gather(step, deadline)
        return time.sleep(step.seconds) if isinstance(step, Sleep) else step()

    def _gather(self, step: Gather, deadline: Deadline) -> list[Any]:
        def attempt(routine: Routine[Any]) -> Any:
            try:
                return self._run(routine, deadline)
            except Exception as error:
                return error

        threads = ThreadPoolExecutor(step.concurrency)
        try:
            futures = [threads.submit(attempt, routine) for routine in step.routines]
            for _ in as_completed(futures):
                step.on_done()
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, no more may start.

    def _call(self, rpc: Rpc[_T], deadline: Deadline) -> _T:
        retries = Retries(self._endpoint.max_retries * rpc.retries, deadline)
        while True:
            call = self._send(rpc.path, rpc.payload, deadline)
            replies, size = [], 0
            try:
                for reply in call:
                    rpc.check_size(size := size + len(reply))
                    replies.append(reply)
                return rpc.decode(replies)
            except grpc.RpcError as error:
                # A traceback would keep the callers' frames in a cycle, and a stream in them
                # would then outlive its last use.
                error.__traceback__ = None
                failure = status.from_status(error.code(), error.details())
            finally:
                call.cancel()
            if replies or (pause_s := retries.pause_s(failure)) is None:
                return rpc.on_error(failure)
            time.sleep(pause_s)

    def _exchange(self, exchange: Exchange[_T], deadline: Deadline) -> _T:
        if self._closed:
            raise _transport.closed_error()
        metadata = self._endpoint.metadata
        return OpenExchange(exchange, self._channel, metadata, deadline.remaining_s()).finish()

    def _send(
        self, path: str, payload: bytes, deadline: Deadline, metadata: tuple[Any, ...] = ()
    ) -> Any:
        # On the wire a unary call is a stream of one reply, so one kind of call serves for all.
        try:
            method = self._channel.unary_stream(path)
            metadata = self._endpoint.metadata + metadata
            return method(payload, timeout=deadline.remaining_s(), metadata=metadata)
        except ValueError:
            if self._closed:
                raise _transport.closed_error() from None
            raise
