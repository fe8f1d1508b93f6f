"""The statuses and the shapes of SGLang's errors."""

from collections.abc import Callable
from typing import Any

from ..worker.errors import CallError, ErrorKind, ScriptedError

# A route says how its errors look, by a function from the status and the message to the body.
ErrorShape = Callable[[int, str], Any]

_STATUSES = {
    ErrorKind.INVALID: 400,
    ErrorKind.WRONG_STATE: 400,
    ErrorKind.OUT_OF_RANGE: 400,
    ErrorKind.ALREADY_EXISTS: 400,
    ErrorKind.NOT_FOUND: 404,
    ErrorKind.ABORTED: 499,
    ErrorKind.UNSUPPORTED: 501,
    ErrorKind.EXHAUSTED: 503,
    ErrorKind.UNAVAILABLE: 503,
    ErrorKind.TIMED_OUT: 504,
}


class Malformed(CallError):
    """The body is not JSON, or a field has the wrong type. Every route reports this as `flat`."""


def status_of(error: CallError) -> int:
    return error.http_status if isinstance(error, ScriptedError) else _STATUSES.get(error.kind, 500)


def flat(status: int, message: str) -> Any:
    kind = "BadRequest" if status < 500 else "InternalServerError"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": status}


def nested(_: int, message: str) -> Any:
    return {"error": {"message": message}}
