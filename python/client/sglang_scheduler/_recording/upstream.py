"""The proxy's calls to the real server, in bytes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import grpc

from sglang_scheduler._recording.call import Trailers
from sglang_scheduler._transport import Endpoint

_T = TypeVar("_T")
NextRequest = Callable[[], Awaitable[bytes | None]]
# The two ends keep their own limits, so the proxy's are wider than theirs.
MESSAGE_BYTES = 257 << 20
METADATA_BYTES = 1 << 20
WIDE_LIMITS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.max_metadata_size", METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", METADATA_BYTES + 1),
)


class Ending(NamedTuple):
    code: grpc.StatusCode
    details: str
    trailers: Trailers


class UpstreamCall(Protocol):
    async def headers(self) -> Trailers: ...
    def replies(self) -> AsyncIterator[bytes]: ...
    async def ending(self) -> Ending: ...
    def close(self) -> None:
        """Cancel the call, unless it has ended."""


class Upstream:
    """The connections to the real server. They belong to one event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = endpoint.open(grpc.aio, WIDE_LIMITS)
        self._blocking_channel = endpoint.open(grpc, WIDE_LIMITS)

    def send(
        self, method: str, request: bytes, metadata: Trailers, timeout_s: float | None
    ) -> UpstreamCall:
        start = self._channel.unary_stream(method)
        return _SingleRequest(start(request, metadata=tuple(metadata), timeout=timeout_s))

    def stream(
        self, method: str, next_request: NextRequest, metadata: Trailers, timeout_s: float | None
    ) -> UpstreamCall:
        start = self._blocking_channel.stream_stream(method)
        return _RequestStream(
            lambda requests: start(requests, metadata=tuple(metadata), timeout=timeout_s),
            next_request,
        )

    async def close(self) -> None:
        await self._channel.close()
        await asyncio.to_thread(self._blocking_channel.close)


class _SingleRequest:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def headers(self) -> Trailers:
        return _pairs(await self._call.initial_metadata())

    async def replies(self) -> AsyncIterator[bytes]:
        with contextlib.suppress(grpc.RpcError):
            async for reply in self._call:
                yield reply

    async def ending(self) -> Ending:
        call = self._call
        trailers = _pairs(await call.trailing_metadata())
        return Ending(await call.code(), await call.details() or "", trailers)

    def close(self) -> None:
        self._call.cancel()


class _RequestStream:
    """Uses gRPC's blocking API, on a thread.

    If a server ends a call while requests are still being sent, grpc.aio may replace its status
    with INTERNAL.
    """

    def __init__(self, start: Callable[[Iterator[bytes]], Any], next_request: NextRequest) -> None:
        self._loop = asyncio.get_running_loop()
        self._next_request = next_request
        self._reading: asyncio.Task[Any] | None = None
        self._is_closed = False
        self._call = start(self._requests())
        self._thread = ThreadPoolExecutor(1, "upstream")

    async def headers(self) -> Trailers:
        return _pairs(await self._wait(self._call.initial_metadata))

    async def replies(self) -> AsyncIterator[bytes]:
        with contextlib.suppress(grpc.RpcError):
            while (reply := await self._wait(lambda: next(self._call, None))) is not None:
                yield reply

    async def ending(self) -> Ending:
        call = self._call  # It has ended, so these do not block.
        return Ending(call.code(), call.details() or "", _pairs(call.trailing_metadata()))

    def close(self) -> None:
        self._call.cancel()  # This comes first, or the server would see the requests end well.
        self._is_closed = True
        if self._reading is not None:
            self._reading.cancel()
        self._thread.shutdown(wait=False)

    def _wait(self, function: Callable[[], _T]) -> Awaitable[_T]:
        return self._loop.run_in_executor(self._thread, function)

    def _requests(self) -> Iterator[bytes]:
        """gRPC's own thread asks for each request when the server has room for it."""
        with contextlib.suppress(CancelledError):
            while not self._is_closed:
                request = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result()
                if request is None:
                    return
                yield request

    async def _read(self) -> bytes | None:
        self._reading = asyncio.current_task()
        return None if self._is_closed else await self._next_request()


def _pairs(metadata: Any) -> Trailers:
    return [(key, value) for key, value in metadata or ()]
