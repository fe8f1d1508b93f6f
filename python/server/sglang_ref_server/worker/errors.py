"""How an operation fails. Each front end turns the kind into a status of its own protocol."""

import contextlib
import enum
import logging
from collections.abc import Iterator

from ..backend import InputError, NoMemoryError, PeerError
from ..engine.events import Cause, Failure, Fault
from ..memory import is_shortage

_log = logging.getLogger(__name__)
# A message may travel in a header, and peers drop calls whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000
_MAX_QUOTED_CHARS = 80


class ErrorKind(enum.Enum):
    INVALID = enum.auto()
    NOT_FOUND = enum.auto()
    ALREADY_EXISTS = enum.auto()
    WRONG_STATE = enum.auto()
    OUT_OF_RANGE = enum.auto()
    EXHAUSTED = enum.auto()
    UNAVAILABLE = enum.auto()
    ABORTED = enum.auto()
    TIMED_OUT = enum.auto()
    DATA_LOSS = enum.auto()
    UNSUPPORTED = enum.auto()
    INTERNAL = enum.auto()
    SCRIPTED = enum.auto()


_KINDS = {
    Cause.QUEUE_FULL: ErrorKind.EXHAUSTED,
    Cause.NO_MEMORY: ErrorKind.EXHAUSTED,
    Cause.UNAVAILABLE: ErrorKind.UNAVAILABLE,
    Cause.NO_VALID_TOKEN: ErrorKind.WRONG_STATE,
    Cause.INTERNAL: ErrorKind.INTERNAL,
}


class CallError(Exception):
    """A failure whose message is meant for the caller."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        self.kind = kind
        self.message = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(self.message)


class Infeasible(CallError):
    """A well-formed call that the model cannot serve, such as one with too long a prompt.

    Some protocols report these in an ordinary reply, and other errors as a status.
    """


class NoValidToken(CallError):
    """A request's own constraint, bias or processor left it no token to draw."""


class EngineDeath(CallError):
    """The request would have killed the real engine, whose callers then lose their connections."""

    def __init__(self, request_id: str, reason: str) -> None:
        super().__init__(ErrorKind.UNAVAILABLE, f"the real engine dies of this request: {reason}")
        _log.warning("%s ends with UNAVAILABLE, since %s", quote(request_id), self.message)


class ScriptedStatus(CallError):
    """A rule asks for exactly this status, whatever the dialect does with other errors."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(ErrorKind.SCRIPTED, message)
        self.status = status


class ScriptedError(CallError):
    """A rule asks for an error inside a message."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(ErrorKind.SCRIPTED, message)
        self.http_status = http_status


def invalid(field: str, problem: str, error_type: type[CallError] = CallError) -> CallError:
    return error_type(ErrorKind.INVALID, f"{field}: {problem}")


def quote(text: str) -> str:
    """Return a caller's text as one short, harmless line for an error or a log."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")


def as_call_error(error: Exception) -> CallError:
    """Log an unexpected exception, and keep its text from the caller."""
    if isinstance(error, CallError):
        return error
    if is_shortage(error):
        return _no_room(error)
    _log.error("a call failed", exc_info=error)
    message = f"the server failed with {type(error).__name__}; see its log"
    return CallError(ErrorKind.INTERNAL, message)


@contextlib.contextmanager
def backend_errors(field: str) -> Iterator[None]:
    """Turn a back end's refusals into call errors. Bad input is blamed on `field`."""
    try:
        yield
    except InputError as error:
        raise invalid(field, str(error)) from None
    except PeerError as error:
        raise CallError(ErrorKind.ABORTED, f"the group failed: {error}") from None
    except Exception as error:
        if isinstance(error, NoMemoryError) or is_shortage(error):
            raise _no_room(error) from None
        raise


def _no_room(error: Exception) -> CallError:
    reason = str(error).partition("\n")[0] or "out of memory"
    return CallError(ErrorKind.EXHAUSTED, f"there is no room: {reason}")


def error_of(failure: Failure | Fault) -> CallError:
    error_type = NoValidToken if failure.cause is Cause.NO_VALID_TOKEN else CallError
    return error_type(_KINDS[failure.cause], failure.message)
