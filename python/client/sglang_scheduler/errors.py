"""The exception tree. A bad argument raises TypeError or ValueError instead.

Exceptions with fields pass them all to `Exception`, so that they survive pickling.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import grpc

    from sglang_scheduler.journal import Call
    from sglang_scheduler.types import GenerateResult


class SchedulerError(Exception):
    """The base of every exception here."""


class ServerError(SchedulerError):
    """A call failed: the server refused it, broke, or was not reached in time.

    `partial` holds what had arrived, if a Generate call failed after its first message.
    """

    partial: GenerateResult | None = None
    _remark = ""  # This is the client's own addition, which leaves `message` the server's.

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}{self._remark}"


class ContextLengthError(ServerError):
    """The prompt is too long for the server, which accepts one of `limit` tokens."""

    def __init__(self, code: grpc.StatusCode, message: str, prompt_tokens: int, limit: int) -> None:
        super().__init__(code, message)
        self.args += (prompt_tokens, limit)
        self.prompt_tokens = prompt_tokens
        self.limit = limit


class JournalTimeoutError(ServerError):
    """The awaited calls did not come in time. `calls` is what the journal held instead."""

    def __init__(self, code: grpc.StatusCode, message: str, calls: list[Call]) -> None:
        super().__init__(code, message)
        self.args += (calls,)
        self.calls = calls


class ProtocolError(SchedulerError):
    """The server's answer breaks the protocol's rules."""


class IncompleteStreamError(ProtocolError):
    """A stream ended with a sample unfinished. `partial` holds what had arrived."""

    def __init__(self, message: str, partial: GenerateResult) -> None:
        super().__init__(message, partial)
        self.partial = partial

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(SchedulerError):
    """This server cannot honour an option."""


class TokenizerError(SchedulerError):
    """A tokenizer cannot be found, read or used."""
