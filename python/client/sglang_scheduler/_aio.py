"""The asyncio client: the channel, deadlines and cancellation."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._request import Request, check_text, parse_request
from sglang_scheduler._session import GenerateCall, Plan, Session, TokenizerSource
from sglang_scheduler._stream import BaseStream
from sglang_scheduler._transport import QUERY_TIMEOUT_S, Deadline
from sglang_scheduler._wire import sglang, status
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.types import (
    Completion,
    Delta,
    GenerateOptions,
    GenerateResult,
    Health,
    ModelInfo,
)

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_T = TypeVar("_T")


class AsyncStream(BaseStream):
    """The events of one request, for one reader. Leaving `async with` aborts the request.

    The request is sent on entering the block, or else on the first read.
    """

    def __init__(self, request: Request, client: AsyncSchedulerClient) -> None:
        super().__init__(request)
        self._client = client
        self._replies: AsyncIterator[bytes] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta | Completion:
        while not self._events:
            if self._outcome is not None:
                self._result()
                raise StopAsyncIteration
            if self._replies is None:
                await self._start()
                continue
            self._awaited = object()
            try:
                self._on_message(await anext(self._replies))
            except StopAsyncIteration:
                self._on_end(None)
            except grpc.RpcError as error:
                self._on_end(status.from_status(error.code(), error.details()))
            except asyncio.CancelledError:
                if not (self._aborted or self._client._closed) or _task_is_cancelling():
                    self._abort()
                    raise
                self._on_end(_transport.closed_error())
        return self._events.popleft()

    async def result(self) -> GenerateResult:
        """Read to the end, and return what `generate` would."""
        async for _ in self:
            pass
        return self._result()

    async def close(self) -> None:
        """Abort the request, from any task. Unfinished samples end with the reason "abort"."""
        self._abort()

    async def __aenter__(self) -> Self:
        if self._replies is None and self._outcome is None:
            await self._start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _start(self) -> None:
        deadline = Deadline(self._request.timeout_s)
        call = await self._client._prepare(self._request, deadline)
        if self._aborted:
            self._begin(call, lambda: None)
            self._on_end(None)
            return
        replies = self._client._send(call.path, call.payload, deadline)
        self._begin(call, replies.cancel)
        self._replies = aiter(replies)
        # The call is in a reference cycle, so dropping the stream would not cancel it in time.
        weakref.finalize(self, _cancel_soon, asyncio.get_running_loop(), replies).atexit = False


def _cancel_soon(loop: asyncio.AbstractEventLoop, call: Any) -> None:
    if not (call.done() or loop.is_closed()):
        loop.call_soon_threadsafe(call.cancel)


def _task_is_cancelling() -> bool:
    """gRPC raises CancelledError for a cancelled call too. Python 3.10 cannot tell them apart."""
    cancelling = getattr(asyncio.current_task(), "cancelling", None)
    return bool(cancelling and cancelling())


class AsyncSchedulerClient:
    """`SchedulerClient` for asyncio. It belongs to the event loop that first uses it."""

    def __init__(self, target: str, *, tokenizer: TokenizerSource = None) -> None:
        self._session = Session(tokenizer)
        self._address = _transport.grpc_target(target)
        self._channel: grpc.aio.Channel | None = None  # Made late, as it binds to a loop.
        self._closed = False
        self._learning = asyncio.Lock()
        self._streams: weakref.WeakSet[AsyncStream] = weakref.WeakSet()
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()

    async def generate(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> GenerateResult:
        """Continue a text or a sequence of token ids, and return every sample whole."""
        async with self._stream(parse_request(prompt, options, stream=False)) as stream:
            return await stream.result()

    def stream(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> AsyncStream:
        """Like `generate`, but yield each sample's `Delta`s as they come, then its `Completion`."""
        return self._stream(parse_request(prompt, options, stream=True))

    async def abort(self, request_id: str, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> bool:
        """End a request, and return whether the server says that it knew it.

        SGLang's own servers also end every request whose id starts with `request_id`.
        """
        rpc = sglang.abort(check_text("request_id", request_id))
        streams = [stream for stream in self._streams if stream.request_id == request_id]
        known = await self._call(rpc, Deadline(timeout_s))
        for stream in streams:
            stream._end_once_silent(asyncio.get_running_loop().call_later)
        return known

    async def health(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> Health:
        """Ask whether the engine works. A server that is out of reach raises `ServerError`."""
        return await self._call(sglang.health(), Deadline(timeout_s))

    async def model_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ModelInfo:
        """Describe the served model."""
        return await self._call(sglang.model_info(), Deadline(timeout_s))

    async def tokenizer(self, *, timeout_s: float | None = None) -> Tokenizer:
        """Return the tokenizer that this client uses, loading it if need be."""
        return await self._learn(self._session.tokenizer(), Deadline(timeout_s))

    async def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        self._closed = True
        for call in list(self._calls):  # Older releases of gRPC leave them running.
            call.cancel()
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _stream(self, request: Request) -> AsyncStream:
        stream = AsyncStream(request, self)
        self._streams.add(stream)
        return stream

    async def _prepare(self, request: Request, deadline: Deadline) -> GenerateCall:
        if not self._session.is_ready_for(request):
            await self._learn(self._session.learn(request), deadline)
        return await self._run(self._session.prepare(request), deadline)

    async def _learn(self, plan: Plan[_T], deadline: Deadline) -> _T:
        async def in_turn() -> _T:
            async with self._learning:
                return await self._run(plan, deadline)

        remaining_s = deadline.remaining_s()
        try:
            return await asyncio.wait_for(in_turn(), remaining_s)
        except asyncio.TimeoutError:
            raise deadline.error() from None

    async def _run(self, plan: Plan[_T], deadline: Deadline) -> _T:
        try:
            step = next(plan)
            while True:
                try:
                    if isinstance(step, Rpc):
                        result = await self._call(step, deadline)
                    else:
                        result = await asyncio.to_thread(step)
                except SchedulerError as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(result)
        except StopIteration as done:
            value: _T = done.value
            return value

    async def _call(self, rpc: Rpc[_T], deadline: Deadline) -> _T:
        call = self._send(rpc.path, rpc.payload, deadline)
        replies, size = [], 0
        try:
            async for reply in call:
                rpc.check_size(size := size + len(reply))
                replies.append(reply)
        except grpc.RpcError as error:
            raise status.from_status(error.code(), error.details()) from None
        except asyncio.CancelledError:
            if not self._closed or _task_is_cancelling():
                raise
            raise _transport.closed_error() from None
        finally:
            call.cancel()
        return rpc.decode(replies)

    def _send(self, path: str, payload: bytes, deadline: Deadline) -> Any:
        if self._closed:
            raise _transport.closed_error()
        if self._channel is None:
            self._channel = grpc.aio.insecure_channel(self._address, _transport.CHANNEL_OPTIONS)
        # On the wire a unary call is a stream of one reply, so one kind of call serves for all.
        method: Any = self._channel.unary_stream(path)
        call = method(payload, timeout=deadline.remaining_s())
        self._calls.add(call)
        return call
