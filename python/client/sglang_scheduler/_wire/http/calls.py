"""Describes calls whose request and reply are JSON."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

import jiter
from grpc import StatusCode

from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ProtocolError, SchedulerError, ServerError, UnsupportedError

_T = TypeVar("_T")


def get(path: str, convert: Callable[[Any], _T]) -> Rpc[_T]:
    """`convert` gets the reply's JSON, and may take its shape for granted."""
    return plain("GET", path, b"", lambda body: convert(parse(path, body)))


def post(path: str, body: Mapping[str, Any], convert: Callable[[Any], _T]) -> Rpc[_T]:
    """`convert` gets the reply's JSON, or None for an empty reply."""
    return plain("POST", path, encode(body), lambda reply: convert(parse(path, reply or b"null")))


def plain(method: str, path: str, payload: bytes, convert: Callable[[bytes], _T]) -> Rpc[_T]:
    """Describe a call whose reply need not be JSON."""

    def decode(replies: list[bytes]) -> _T:
        if len(replies) != 1:
            raise ProtocolError(f"{path} sent {len(replies)} replies instead of one")
        with expecting_shape(path):
            return convert(replies[0])

    return Rpc(f"{method} {path}", payload, decode, on_error=partial(_fail, path))


def encode(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, allow_nan=False, separators=(",", ":")).encode()


def parse(path: str, data: bytes) -> Any:
    try:
        return jiter.from_json(data, cache_mode="keys")
    except ValueError as error:
        raise ProtocolError(f"{path} sent invalid JSON: {error}") from None


@contextlib.contextmanager
def expecting_shape(path: str) -> Iterator[None]:
    """JSON has no schema, so a reply of the wrong shape shows only as it is read."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"{type(error).__name__}: {str(error)[:200]}"
        raise ProtocolError(f"{path} sent a reply of an unknown shape ({fault})") from error


def explain(path: str, error: ServerError) -> SchedulerError:
    if error.code is not StatusCode.UNIMPLEMENTED:
        return error
    route = path.partition("?")[0]
    return UnsupportedError(f"this server (protocol sglang-http) lacks {route}: {error}")


def _fail(path: str, error: ServerError) -> NoReturn:
    raise explain(path, error)
