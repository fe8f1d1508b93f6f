"""Takes one request from aiohttp to a route, and the answer back."""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from ..worker import limits
from ..worker.errors import as_call_error, invalid
from ..worker.timeouts import within
from .bodies import Gauge, decode
from .encoding import encode
from .errors import ErrorShape, Malformed, Refusal, malformed, nested, refusal, status_of
from .fields import Fields, typed
from .gate import Gate
from .route import Answer, Events, Json, Text

_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")
_PIECE_BYTES = 256 << 10  # Other calls get a turn between two pieces of a body.
_DONE = b"data: [DONE]\n\n"


class Caller:
    """The routes' `Call` for aiohttp. It lasts for one request, on the event loop."""

    def __init__(
        self, request: web.BaseRequest, path_values: Mapping[str, str], data: bytes
    ) -> None:
        self.data, self.path_values, self._request = data, path_values, request
        self.weight_versions: list[str] = []
        self.query: Mapping[str, str] = request.query
        self._body: Fields | None = None

    def body(self) -> Fields:
        if self._body is None:
            if not self.data:
                raise invalid("body", "is required, and must be a JSON object", Malformed)
            kind = self._request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
            if not (kind.startswith("application/") and kind.endswith(("/json", "+json"))):
                raise invalid("Content-Type", "must be application/json", Malformed)
            self._body = Fields(typed("body", decode(self.data), dict))
        return self._body

    def headers(self) -> dict[str, str]:
        pairs = (
            (name.decode(errors="replace").lower(), value.decode(errors="replace"))
            for name, value in self._request.raw_headers
        )
        return {name: value for name, value in pairs if name not in _CREDENTIALS}

    def is_out_of_time(self) -> bool:
        return False  # HTTP has no deadlines.

    def drop_connection(self) -> None:
        if (transport := self._request.transport) is not None:
            transport.abort()


async def serve(gate: Gate, request: web.BaseRequest) -> web.StreamResponse:
    shape: ErrorShape = nested
    try:
        _check_head(request)
        called = request.get_extra_info("sockname", ("127.0.0.1",))[0]  # A closed one has none.
        route, path_values = gate.admit(request.method, request.path, request.headers, called)
        shape = route.error_shape
        answer = await route.handler(Caller(request, path_values, await _read(request)))
        return await _stream(request, answer) if isinstance(answer, Events) else _whole(answer)
    except Refusal as error:
        response = refused(error)
    except Exception as error:
        response = _whole(_failure(shape, error))
    if not request.content.is_eof():  # Nobody will read the rest of the body.
        response.force_close()
    return response


def refused(error: Refusal) -> web.Response:
    response = _whole(Json(error.body, error.status))
    response.headers.update(error.headers or {})
    return response


def _check_head(request: web.BaseRequest) -> None:
    size = sum(len(name) + len(value) for name, value in request.raw_headers)
    if size > limits.HEADER_BYTES:
        raise refusal(431, f"the headers have {size} bytes, but the limit is {limits.HEADER_BYTES}")


async def _read(request: web.BaseRequest) -> bytes:
    """Refuse a body as soon as it is known to be past a limit, which may be before it is sent."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise refusal(415, "Content-Encoding: a body must not be compressed")
    _check_size(request.content_length or 0)
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    gauge, data, deadline = Gauge(), io.BytesIO(), time.monotonic() + limits.UPLOAD_SECONDS
    while not request.content.at_eof():
        piece = await _piece(request, deadline)
        _check_size(data.tell() + len(piece))
        gauge.add(piece)
        data.write(piece)
    return data.getvalue()


async def _piece(request: web.BaseRequest, deadline: float) -> bytes:
    content = request.content
    try:
        if content.is_eof() and content.total_bytes <= _PIECE_BYTES:  # Most come with their head.
            return content.read_nowait()
        timeout_s = min(limits.UPLOAD_SILENCE_SECONDS, deadline - time.monotonic())
        return await within(timeout_s, content.read(_PIECE_BYTES))
    except asyncio.TimeoutError:
        silence, whole = limits.UPLOAD_SILENCE_SECONDS, limits.UPLOAD_SECONDS
        raise refusal(408, f"body: paused for {silence} s, or took over {whole} s") from None
    except (web.RequestPayloadError, HttpProcessingError, OSError):
        raise refusal(400, "body: broke off, or its chunks are malformed") from None


def _check_size(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        raise refusal(413, f"body: has over {limits.MESSAGE_BYTES} bytes, which is the limit")


def _failure(shape: ErrorShape, error: Exception) -> Json:
    failure = as_call_error(error)
    status = status_of(failure)
    shape = malformed if isinstance(failure, Malformed) else shape
    return Json(shape(status, failure.message), status)


def _whole(answer: Answer) -> web.Response:
    if isinstance(answer, Text):
        body, kind = answer.text.encode(), f"{answer.content_type}; charset=utf-8"
    else:
        assert isinstance(answer, Json)
        body, kind = _bytes(answer.value), "application/json"
    headers = {"Content-Type": kind, "X-Content-Type-Options": "nosniff"}
    if len(body) <= _PIECE_BYTES:
        return web.Response(body=body, status=answer.status, headers=headers)
    headers["Content-Length"] = str(len(body))
    return web.Response(body=_pieces(body), status=answer.status, headers=headers)


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    """A single write would copy the whole reply, and encrypt it, while every other call waits."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)


async def _stream(request: web.BaseRequest, answer: Events) -> web.StreamResponse:
    """A write waits while the caller does not read, and the worker then parks the request."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    ending = _DONE
    with contextlib.suppress(ConnectionError):  # The caller left during a write.
        try:
            async with contextlib.aclosing(answer.events) as events:
                async for event in events:
                    data = _event(event)
                    if not response.prepared:
                        await response.prepare(request)
                    await response.write(data)
        except ConnectionError:
            raise
        except Exception as error:
            if not response.prepared:
                raise
            ending = _event(_failure(answer.error_shape, error).value) + _DONE
        await response.prepare(request)
        await response.write_eof(ending)
    return response


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % _bytes(value)


def _bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else encode(value)
