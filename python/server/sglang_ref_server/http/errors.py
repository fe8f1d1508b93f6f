"""The statuses and the shapes of SGLang's errors."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from ..worker.errors import CallError, ErrorKind, ScriptedError, ScriptedStatus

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
# A rule names a gRPC status. Google's own gateways translate them so, and the rest to 500.
_SCRIPTED = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    **dict.fromkeys(("ALREADY_EXISTS", "ABORTED"), 409),
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class Malformed(CallError):
    """The body is not JSON, or a field has the wrong type. Every route reports this alike."""


class Refusal(Exception):
    """A request that reaches no route. It has its whole reply."""

    def __init__(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status)
        self.status, self.body, self.headers = status, body, headers


def refusal(status: int, message: str) -> Refusal:
    return Refusal(status, malformed(status, message))


def status_of(error: CallError) -> int:
    if isinstance(error, ScriptedStatus):
        return _SCRIPTED.get(error.status, 500)
    return error.http_status if isinstance(error, ScriptedError) else _STATUSES.get(error.kind, 500)


def flat(status: int, message: str) -> Any:
    kind = "BadRequestError" if status < 500 else "InternalServerError"
    return {"object": "error", "message": message, "type": kind, "param": None, "code": status}


def nested(_: int, message: str) -> Any:
    return {"error": {"message": message}}


def malformed(status: int, message: str) -> Any:
    return {**flat(status, message), "type": HTTPStatus(status).phrase}


def in_stream(status: int, message: str) -> Any:
    details = {"type": "invalid_request_error", "code": status, "retryable": False}
    return {"error": {"message": message, **details}}
