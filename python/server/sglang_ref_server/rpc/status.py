"""The gRPC status of each kind of error."""

from grpc import StatusCode

from ..worker.errors import ErrorKind, ScriptedStatus, as_call_error

Trailers = tuple[tuple[str, str], ...]

CODES = {
    ErrorKind.INVALID: StatusCode.INVALID_ARGUMENT,
    ErrorKind.NOT_FOUND: StatusCode.NOT_FOUND,
    ErrorKind.ALREADY_EXISTS: StatusCode.ALREADY_EXISTS,
    ErrorKind.WRONG_STATE: StatusCode.FAILED_PRECONDITION,
    ErrorKind.OUT_OF_RANGE: StatusCode.OUT_OF_RANGE,
    ErrorKind.EXHAUSTED: StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.UNAVAILABLE: StatusCode.UNAVAILABLE,
    ErrorKind.ABORTED: StatusCode.ABORTED,
    ErrorKind.TIMED_OUT: StatusCode.DEADLINE_EXCEEDED,
    ErrorKind.DATA_LOSS: StatusCode.DATA_LOSS,
    ErrorKind.UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    ErrorKind.INTERNAL: StatusCode.INTERNAL,
    ErrorKind.SCRIPTED: StatusCode.UNKNOWN,
}


class Status(Exception):
    """A handler raises this where its dialect departs from the usual status of an error."""

    def __init__(self, code: StatusCode, message: str, trailers: Trailers = ()) -> None:
        super().__init__(message)
        self.code, self.message, self.trailers = code, message, trailers


def status_of(error: Exception) -> Status:
    if isinstance(error, Status):
        return error
    if isinstance(error, ScriptedStatus):
        return Status(StatusCode[error.status], error.message)
    failure = as_call_error(error)
    return Status(CODES[failure.kind], failure.message)
