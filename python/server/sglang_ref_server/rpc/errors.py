"""How a handler ends a call with a status."""

from grpc import StatusCode

# A status travels in a header, and peers drop calls whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000
_MAX_QUOTED_CHARS = 80


class CallError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        self.code = code
        self.message = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(self.message)


def invalid(field: str, problem: str) -> CallError:
    return CallError(StatusCode.INVALID_ARGUMENT, f"{field}: {problem}")


def quote(text: str) -> str:
    """A caller's text as one short, harmless line for an error or a log."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")
