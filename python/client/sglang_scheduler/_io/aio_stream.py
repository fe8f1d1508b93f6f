"""Waits for one Generate call's messages on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._calls.generate_call import GenerateCall
from sglang_scheduler._input.request import Request
from sglang_scheduler._io.aio_copies import Copies
from sglang_scheduler._io.aio_leftovers import Leftovers
from sglang_scheduler._io.stream import BaseStream
from sglang_scheduler._transport import Deadline, Retries
from sglang_scheduler._wire import status
from sglang_scheduler.errors import ServerError
from sglang_scheduler.types import Completion, Delta, GenerateResult

if TYPE_CHECKING:
    from typing_extensions import Self


class _Connection(Protocol):
    """What a stream needs from the connection that started it."""

    closed: bool

    def retries(self, deadline: Deadline) -> Retries: ...

    def leftovers(self) -> Leftovers: ...

    async def prepare(self, request: Request, deadline: Deadline) -> GenerateCall: ...

    def send(
        self, path: str, payload: bytes, deadline: Deadline, metadata: tuple[Any, ...]
    ) -> Any: ...


class AsyncStream(BaseStream):
    """The events of one request, for one reader. Leaving `async with` aborts the request.

    The request is sent on entering the block, or else on the first read.
    """

    def __init__(self, request: Request, connection: _Connection) -> None:
        super().__init__(request)
        self._connection = connection
        self._replies: AsyncIterator[object] | None = None
        self._leftovers: Leftovers | None = None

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
                if not self._end_if_orphaned():
                    self._on_end(None, await self._trailing_metadata())
            except RuntimeError:
                if not self._end_if_orphaned():
                    raise
            except grpc.RpcError as error:
                await self._on_failure(status.from_status(error.code(), error.details()))
            except asyncio.CancelledError:
                if not (self._aborted or self._connection.closed) or task_is_cancelling():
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
        if self._leftovers is not None:
            await self._leftovers.freed(self.request_id)

    async def __aenter__(self) -> Self:
        if self._replies is None and self._outcome is None:
            await self._start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _start(self) -> None:
        self._deadline = deadline = Deadline(self._request.timeout_s)
        self._retries = self._connection.retries(deadline)
        self._send(await self._connection.prepare(self._request, deadline))

    def _end_if_orphaned(self) -> bool:
        """Fail the stream if the event loop that sent its call is not the one that reads it."""
        if self._loop is asyncio.get_running_loop():
            return False
        self._cancel_call()
        advice = "a stream must be read in the event loop that started it"
        self._on_end(ServerError(grpc.StatusCode.CANCELLED, advice))
        return True

    async def _on_failure(self, error: ServerError) -> None:
        if self._gets_round(error):
            return
        if (pause_s := self._pause_before_retry(error, self._retries)) is None:
            self._on_end(error)
        else:
            await asyncio.sleep(pause_s)
            self._send(self._call)

    def _call_later(self, delay_s: float, function: Callable[[], None]) -> object:
        return self._loop.call_later(delay_s, function)

    def _send(self, call: GenerateCall) -> None:
        if self._aborted:
            self._begin(call, lambda: None)
            self._on_end(None)
            return
        # The calls share a deadline, so if it stops one from being sent, it ends the others too.
        send = partial(
            self._connection.send, deadline=self._deadline, metadata=self._request.metadata
        )
        calls = [send(rpc.path, rpc.payload) for rpc in call.rpcs]
        replies: Any = calls[0] if len(calls) == 1 else Copies(calls)
        self._loop = asyncio.get_running_loop()
        self._begin(call, partial(cancel, replies))
        if call.leftovers and self._leftovers is None:
            self._leftovers = self._connection.leftovers()
            free = partial(self._leftovers.free, call.leftovers, self._request)
            self._on_leaving(free, at_exit=False)
        self._replies, self._trailing_metadata = aiter(replies), replies.trailing_metadata
        # The call is in a reference cycle, so dropping the stream would not cancel it in time.
        weakref.finalize(self, _cancel_soon, self._loop, replies).atexit = False


def cancel(call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The call could not tell a loop that is closed.
        call.cancel()


def _cancel_soon(loop: asyncio.AbstractEventLoop, call: Any) -> None:
    if not (call.done() or loop.is_closed()):
        loop.call_soon_threadsafe(call.cancel)


def task_is_cancelling() -> bool:
    """gRPC raises CancelledError for a cancelled call too. Python 3.10 cannot tell them apart."""
    cancelling = getattr(asyncio.current_task(), "cancelling", None)
    return bool(cancelling and cancelling())
