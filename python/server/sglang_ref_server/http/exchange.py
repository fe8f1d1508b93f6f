"""Takes one request from aiohttp to a route, and the answer back."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from ..worker.errors import as_call_error, invalid
from .errors import Malformed, flat, status_of
from .fields import Fields, typed
from .route import Answer, Events, Json, Route, Text

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Caller:
    """The routes' `Call` for aiohttp. It lasts for one request, on the event loop."""

    def __init__(self, request: web.Request, data: bytes) -> None:
        self.data, self._request = data, request
        self.weight_versions: list[str] = []
        self.query: Mapping[str, str] = request.query
        self.path_values: Mapping[str, str] = request.match_info

    def body(self) -> Fields:
        try:
            value = json.loads(self.data)
        except (ValueError, RecursionError):
            raise invalid("body", "is not valid JSON, or nests too deeply", Malformed) from None
        return Fields(typed("body", value, dict))

    def headers(self) -> dict[str, str]:
        pairs = ((name.lower(), value) for name, value in self._request.headers.items())
        return {name: value for name, value in pairs if name != "authorization"}

    def is_out_of_time(self) -> bool:
        return False  # HTTP has no deadlines.

    def drop_connection(self) -> None:
        if (transport := self._request.transport) is not None:
            transport.abort()


async def serve(route: Route, request: web.Request) -> web.StreamResponse:
    try:
        answer = await route.handler(Caller(request, await request.read()))
        if isinstance(answer, Events):
            return await _stream(request, answer)
    except web.HTTPException:
        raise
    except Exception as error:
        answer = _failure(route, error)
    return _response(answer)


def _failure(route: Route, error: Exception) -> Json:
    failure = as_call_error(error)
    shape, status = (
        flat if isinstance(failure, Malformed) else route.error_shape,
        status_of(failure),
    )
    return Json(shape(status, failure.message), status)


def _response(answer: Answer) -> web.Response:
    if isinstance(answer, Text):
        return web.Response(
            text=answer.text, status=answer.status, content_type=answer.content_type
        )
    assert isinstance(answer, Json)
    body = answer.value if isinstance(answer.value, bytes) else _encode(answer.value).encode()
    return web.Response(body=body, status=answer.status, content_type="application/json")


async def _stream(request: web.Request, answer: Events) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    async with contextlib.aclosing(answer.events) as events:
        try:
            async for event in events:
                if not response.prepared:
                    await response.prepare(request)
                await response.write(_event(event))
            await response.prepare(request)
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # The caller left during a write.
    return response


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % (value if isinstance(value, bytes) else _encode(value).encode())
