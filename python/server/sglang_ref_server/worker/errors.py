"""How a handler ends a call with a status."""

from grpc import StatusCode

# A status travels in a header, and peers drop calls whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000
_MAX_QUOTED_CHARS = 80


class CallError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        self.code = code
        self.trailers: tuple[tuple[str, str], ...] = ()
        self.message = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(self.message)


class Infeasible(CallError):
    """A well-formed request that the model cannot run, such as one with too long a prompt."""


class NoValidToken(CallError):
    """A request whose own constraint, bias or processor left it no token."""


class ScriptedStatus(CallError):
    """Sent as exactly this status, whatever the protocol's habits."""


class ScriptedError(CallError):
    """Sent inside a message."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(StatusCode.UNKNOWN, message)
        self.http_status = http_status


def invalid(field: str, problem: str, kind: type[CallError] = CallError) -> CallError:
    return kind(StatusCode.INVALID_ARGUMENT, f"{field}: {problem}")


def quote(text: str) -> str:
    """A caller's text as one short, harmless line for an error or a log."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")
