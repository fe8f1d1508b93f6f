"""A gRPC proxy that passes every call on as bytes, and gives it to a recorder."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import grpc

from sglang_scheduler._recording import schemas, secrets
from sglang_scheduler._recording.call import METADATA_KEY, Trailers
from sglang_scheduler._recording.recorder import OpenCall, Recorder
from sglang_scheduler._recording.upstream import WIDE_LIMITS, Ending, Upstream, UpstreamCall
from sglang_scheduler._transport import Endpoint

_UNLIMITED = 2**31 - 1
_SERVER_OPTIONS = (
    *WIDE_LIMITS,
    ("grpc.so_reuseport", 0),  # A second server would share a busy port in silence.
    # By default gRPC turns away part of a burst, and hangs up on a caller that pings often.
    ("grpc.server.max_pending_requests", _UNLIMITED),
    ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
)
# These describe one connection, and the next has its own.
_HOP_HEADERS = ("user-agent", "content-length", "content-type", "accept-encoding", "date")
_PRINTABLE = bytes(range(0x20, 0x7F))
_CANCELLATION_S = 0.02
_REFUSAL_S = 0.05
_TRANSIT_S = 0.05
_HEALTH_SERVICE = "grpc.health.v1.Health"


@contextlib.asynccontextmanager
async def proxying(address: str, target: Endpoint, recorder: Recorder) -> AsyncIterator[int]:
    """Listen on HOST:PORT, and yield the port. Leaving closes the recorder, and ends every call."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(recorder.close)
        upstream = Upstream(target)
        stack.push_async_callback(upstream.close)
        handler = _Proxy(upstream, list(target.metadata), recorder)
        server = grpc.aio.server(handlers=[handler], options=_SERVER_OPTIONS)
        try:
            port = server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(f"cannot listen on {address}: it is in use, or not this host's") from None
        await server.start()
        stack.push_async_callback(server.stop, None)
        # The recorder closes first, or the open calls would seem to have been cancelled by callers.
        stack.callback(recorder.close)
        yield port


class _Proxy(grpc.GenericRpcHandler):
    """Serves every RPC as a stream both ways, which on the wire it is."""

    def __init__(self, upstream: Upstream, own_metadata: Trailers, recorder: Recorder) -> None:
        self._upstream, self._own_metadata, self._recorder = upstream, own_metadata, recorder

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.stream_stream_rpc_method_handler(
            functools.partial(self._relay, handler_call_details.method)
        )

    async def _relay(self, method: str, _: object, context: Any) -> None:
        metadata = _end_to_end(context.invocation_metadata() or ())
        keys = secrets.keys_in([*metadata, *self._own_metadata])
        given = {key for key, _ in metadata}
        metadata += [pair for pair in self._own_metadata if pair[0] not in given]
        path = f"/{method.removeprefix('/')}"  # gRPC lets a caller leave out the slash.
        caller = _Caller(context, self._recorder.begin(path, context.time_remaining(), keys))
        try:
            with contextlib.closing(await self._start(method, metadata, caller)) as call:
                await _pass_replies(call, caller)
                ending = await call.ending()
        except asyncio.CancelledError:
            caller.note_departure()
            raise
        except grpc.aio.InternalError:  # A write to a caller that has just left raises this.
            caller.note_departure()
            return
        await caller.end(ending)

    async def _start(self, method: str, metadata: Trailers, caller: "_Caller") -> UpstreamCall:
        if _takes_one_request(method) and (request := await caller.next_request()) is not None:
            return self._upstream.send(method, request, metadata, caller.timeout_s())
        return self._upstream.stream(method, caller.next_request, metadata, caller.timeout_s())


class _Caller:
    """The caller's side of one call. Whatever passes through it is recorded."""

    def __init__(self, context: Any, record: OpenCall) -> None:
        self._context, self._record = context, record
        self._runs_out_at = None
        if (timeout_s := self.timeout_s()) is not None:
            # A timeout is rounded up on the wire, so the caller's own ends a little sooner.
            self._runs_out_at = time.monotonic() + 0.98 * timeout_s - _TRANSIT_S

    def timeout_s(self) -> float | None:
        left_s: float | None = self._context.time_remaining()
        return left_s

    async def next_request(self) -> bytes | None:
        request = await self._context.read()
        if not isinstance(request, bytes):
            # A cancellation first looks like the end of the requests, and half of an upload must
            # not pass for a whole one. A second read and a pause let gRPC tell which it was.
            await self._context.read()
            await asyncio.sleep(_CANCELLATION_S)
            return None
        await self._record.add_request(request)
        return request

    async def send_headers(self, headers: Trailers) -> None:
        await self._context.send_initial_metadata(_end_to_end(headers))

    async def send(self, reply: bytes) -> None:
        await self._record.add_reply(reply)
        await self._context.write(reply)

    async def end(self, ending: Ending) -> None:
        """The call is in the file before the caller learns that it has ended."""
        code, details, trailers = ending.code, ending.details, _end_to_end(ending.trailers)
        is_timeout = code is grpc.StatusCode.DEADLINE_EXCEEDED and self._is_out_of_time()
        await self._record.end(code.name, details, trailers, abandoned=is_timeout)
        self._context.set_trailing_metadata(tuple(trailers))
        self._context.set_code(code)
        self._context.set_details(details)

    def note_departure(self) -> None:
        status = "DEADLINE_EXCEEDED" if self._is_out_of_time() else "CANCELLED"
        self._record.end(status, "", [], abandoned=True)

    def _is_out_of_time(self) -> bool:
        return self._runs_out_at is not None and time.monotonic() >= self._runs_out_at


async def _pass_replies(call: UpstreamCall, caller: _Caller) -> None:
    """A refusal has no headers, and must get none: gRPC never retries a call that has had some."""
    headers, replies = await call.headers(), call.replies()
    if headers:
        await caller.send_headers(headers)
    else:  # Empty headers look like none, unless the call goes on after them.
        first = asyncio.ensure_future(anext(replies, None))  # Closing the call ends this too.
        await asyncio.wait([first], timeout=_REFUSAL_S)
        if not first.done() or first.result() is not None:
            await caller.send_headers([])
        if (reply := await first) is not None:
            await caller.send(reply)
    async for reply in replies:
        await caller.send(reply)


def _takes_one_request(method: str) -> bool:
    """Such a call needs no thread."""
    found = schemas.description(method)
    return not found.client_streaming if found else schemas.split(method)[0] == _HEALTH_SERVICE


def _end_to_end(metadata: Any) -> Trailers:
    """gRPC receives any header of HTTP/2, but fails a call that sends one outside its own rules."""
    return [
        (key, quote(value, _PRINTABLE) if isinstance(value, str) else value)
        for key, value in metadata
        if key not in _HOP_HEADERS and METADATA_KEY.fullmatch(key)
    ]
