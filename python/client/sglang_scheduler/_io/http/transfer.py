"""One HTTP request and its response, as replies and a status."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from ssl import SSLError
from typing import TypeAlias, cast

import anyio
import grpc
import httpx2
from grpc import StatusCode

from sglang_scheduler._io.http.events import EventSplitter
from sglang_scheduler._io.http.pool import Connection, Pool
from sglang_scheduler._wire.http.failures import no_answer, read_failure
from sglang_scheduler._wire.rpc import MAX_MESSAGE_BYTES
from sglang_scheduler.errors import UnsupportedError

Metadata: TypeAlias = Iterable[tuple[str, str]]
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "upgrade")
_MAX_FAILURE_BYTES = 1 << 20
# The response is read this far ahead of its reader, and each reply counts a little extra.
_READ_AHEAD_BYTES, _REPLY_OVERHEAD_BYTES = 256 << 10, 64


class Failure(grpc.RpcError):
    """A call's status in gRPC's form, which is all that the connections know."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)

    def code(self) -> StatusCode:
        return cast(StatusCode, self.args[0])

    def details(self) -> str:
        return cast(str, self.args[1])


Arrival: TypeAlias = bytes | Failure | None
"""A reply, or else the call's end: a failure, or None."""


def build_request(url: str, route: str, payload: bytes, metadata: Metadata) -> httpx2.Request:
    """`route` is a method and a path, such as "POST /generate"."""
    method, _, path = route.partition(" ")
    if not path:
        raise UnsupportedError(f"an HTTP target cannot take the gRPC call {route}")
    headers = [(key, value.strip()) for key, value in metadata]
    if framing := [key for key, _ in headers if key in _FRAMING_HEADERS]:
        raise ValueError(f"metadata cannot set the header {framing[0]!r}")
    own = {"accept-encoding": "identity", "user-agent": "sglang-scheduler"}
    own |= {"content-type": "application/json"} if payload else {}
    headers += [each for each in own.items() if each[0] not in dict(headers)]
    return httpx2.Request(method, url + path, headers=headers, content=payload)


class Transfer:
    """Delivers each event of a stream, or else the whole body, and then the end, exactly once.

    It runs on one event loop. Only `took` may be called from another thread, the reader's.
    """

    def __init__(
        self, request: httpx2.Request, timeout_s: float | None, deliver: Callable[[Arrival], None]
    ) -> None:
        self._request, self._timeout_s, self._deliver = request, timeout_s, deliver
        self.has_ended = False
        self._scope: anyio.CancelScope | None = None
        self._connection: Connection | None = None
        self._delivered_bytes = self._taken_bytes = 0
        self._wake: Callable[[], object] | None = None

    def cancel(self) -> None:
        self._end(Failure(StatusCode.CANCELLED, "the call was cancelled"))

    def took(self, reply: bytes) -> None:
        self._taken_bytes += len(reply) + _REPLY_OVERHEAD_BYTES
        if (wake := self._wake) is not None and not self._is_far_ahead(_READ_AHEAD_BYTES // 2):
            wake()

    async def run(self, pool: Pool) -> None:
        if self.has_ended:
            return
        timer = None
        if self._timeout_s is not None:
            late = Failure(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
            timer = asyncio.get_running_loop().call_later(self._timeout_s, self._end, late)
        try:
            # httpx runs on anyio, whose scopes may swallow a task's own cancellation.
            with anyio.CancelScope() as self._scope:
                async with pool.connection() as self._connection:
                    await self._exchange(self._connection)
                self._scope = self._connection = None  # The next call may have it now.
                self._end(None)
        except Failure as failure:
            self._end(Failure(*failure.args))  # The traceback would keep the response alive.
        except Exception as error:
            self._end(Failure(*no_answer(self._request.url.netloc.decode(), _cause(error))))
        finally:
            self.cancel()
            if timer is not None:
                timer.cancel()

    def _end(self, outcome: Failure | None) -> None:
        if not self.has_ended:
            self.has_ended = True
            if self._connection is not None:
                self._connection.hang_up()
            if self._scope is not None:
                self._scope.cancel()
            self._deliver(outcome)

    async def _exchange(self, connection: Connection) -> None:
        _check_size("request", len(self._request.content))
        response = await connection.send(self._request)
        pieces = aiter(cast(httpx2.AsyncByteStream, response.stream))
        try:
            if not response.is_success:
                body = await _read(pieces, _MAX_FAILURE_BYTES)
                raise Failure(*read_failure(response.status_code, body))
            if (encoding := response.headers.get("content-encoding", "identity")) != "identity":
                raise Failure(StatusCode.INTERNAL, f"the reply is encoded as {encoding!r}, unasked")
            if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
                await self._pass_events(pieces)
            else:
                body = await _read(pieces, MAX_MESSAGE_BYTES)
                _check_size("reply", len(body))
                self._pass(body)
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()

    async def _pass_events(self, pieces: AsyncIterator[bytes]) -> None:
        splitter = EventSplitter()
        async for piece in pieces:
            for event in splitter.feed(piece):
                self._pass(event)
            _check_size("reply", splitter.held_bytes)
            if self._is_far_ahead(_READ_AHEAD_BYTES):
                await self._wait_for_reader()

    def _pass(self, reply: bytes) -> None:
        if not self.has_ended:
            self._delivered_bytes += len(reply) + _REPLY_OVERHEAD_BYTES
            self._deliver(reply)

    def _is_far_ahead(self, limit_bytes: int) -> bool:
        return self._delivered_bytes - self._taken_bytes > limit_bytes

    async def _wait_for_reader(self) -> None:
        """A slow reader holds the server back, so cumulative frames never pile up here."""
        room, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: call_soon(loop, room.set)
        try:
            if self._is_far_ahead(_READ_AHEAD_BYTES):  # The reader may have caught up meanwhile.
                await room.wait()
        finally:
            self._wake = None


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> bool:
    """Run this on a loop, from any thread. Return False if the loop is closed."""
    try:
        loop.call_soon_threadsafe(function)
    except RuntimeError:
        return False
    return True


async def _read(pieces: AsyncIterator[bytes], limit_bytes: int) -> bytes:
    """Stop once the body is known to be too long."""
    body = bytearray()
    async for piece in pieces:
        body += piece
        if len(body) > limit_bytes:
            break
    return bytes(body)


def _cause(error: BaseException) -> str:
    """httpx wraps the system's error several times, and in words that say less."""
    said = type(error).__name__
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and inner.errno and not isinstance(inner, SSLError):
            return os.strerror(inner.errno) if inner.errno > 0 else str(inner)
        said = str(inner) or said
        inner = inner.__cause__ or inner.__context__
    return said


def _check_size(what: str, size_bytes: int) -> None:
    if size_bytes > MAX_MESSAGE_BYTES:
        limit = f"{MAX_MESSAGE_BYTES >> 20} MiB"
        raise Failure(StatusCode.RESOURCE_EXHAUSTED, f"the {what} is larger than {limit}")
