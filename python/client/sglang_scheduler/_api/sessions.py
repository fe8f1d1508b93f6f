"""Dialogues whose history the server keeps, for both clients."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from sglang_scheduler import _checks
from sglang_scheduler._input.turn import parse_turn
from sglang_scheduler._transport import QUERY_TIMEOUT_S
from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.options import TurnOptions
from sglang_scheduler.types import GenerateResult, Prompt

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from sglang_scheduler._io.aio import AsyncConnection
    from sglang_scheduler._io.aio_stream import AsyncStream
    from sglang_scheduler._io.sync import Connection, Stream


class Sessions:
    """Opens sessions on a server that speaks `sglang-http` or `sglang-api-v1`."""

    def __init__(self, io: Connection) -> None:
        self._io = io

    def open(
        self,
        *,
        session_id: str | None = None,
        idle_timeout_s: float | None = None,
        timeout_s: float | None = QUERY_TIMEOUT_S,
    ) -> Session:
        """Open a session. With `idle_timeout_s`, the server closes it once it is unused so long."""
        name, idle_s = _checked(session_id, idle_timeout_s)
        self._io.ask(lambda codec: codec.open_session(name, idle_s), timeout_s)
        return Session(self._io, name)


class Session:
    """An open session, which threads may share. Leaving a `with` block closes it.

    A turn is never sent twice, since the server may have kept it although its reply was lost.
    """

    def __init__(self, io: Connection, session_id: str) -> None:
        self._io, self._id = io, session_id

    @property
    def session_id(self) -> str:
        return self._id

    def generate(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> GenerateResult:
        """Continue the turn `after` with a prompt. Without `after`, begin with no history."""
        return self._io.generate(parse_turn(self._id, prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> Stream:
        """Like `generate`, but as the client's `stream` does. Read it to its end to continue it."""
        return self._io.start(parse_turn(self._id, prompt, options, stream=True))

    def close(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Make the server forget the session. Closing it again is no error."""
        self._io.ask(lambda codec: codec.close_session(self._id), timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with _not_hiding(failure):
            self.close()


class AsyncSessions:
    """`Sessions` for asyncio."""

    def __init__(self, io: AsyncConnection) -> None:
        self._io = io

    def open(
        self,
        *,
        session_id: str | None = None,
        idle_timeout_s: float | None = None,
        timeout_s: float | None = QUERY_TIMEOUT_S,
    ) -> AsyncSession:
        """Return a session that opens when it is awaited, or entered with `async with`."""
        return AsyncSession(self._io, *_checked(session_id, idle_timeout_s), timeout_s)


class AsyncSession:
    """`Session` for asyncio."""

    def __init__(
        self, io: AsyncConnection, session_id: str, idle_s: float | None, timeout_s: float | None
    ) -> None:
        self._io, self._id, self._idle_s, self._timeout_s = io, session_id, idle_s, timeout_s
        self._is_opened = False

    @property
    def session_id(self) -> str:
        return self._id

    async def generate(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> GenerateResult:
        """Continue the turn `after` with a prompt. Without `after`, begin with no history."""
        return await self._io.generate(parse_turn(self._id, prompt, options, stream=False))

    def stream(self, prompt: Prompt, **options: Unpack[TurnOptions]) -> AsyncStream:
        """Like `generate`, but as the client's `stream` does. Read it to its end to continue it."""
        return self._io.start(parse_turn(self._id, prompt, options, stream=True))

    async def close(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Make the server forget the session. Closing it again is no error."""
        await self._io.ask(lambda codec: codec.close_session(self._id), timeout_s)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not self._is_opened:
            name, idle_s = self._id, self._idle_s
            await self._io.ask(lambda codec: codec.open_session(name, idle_s), self._timeout_s)
            self._is_opened = True
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        with _not_hiding(failure):
            await self.close()


def _checked(session_id: str | None, idle_s: float | None) -> tuple[str, float | None]:
    name = os.urandom(16).hex() if session_id is None else session_id
    if idle_s is not None:
        idle_s = _checks.number(1e-3, 1e9, "from 0.001 to 1e9")("idle_timeout_s", idle_s)
    return _checks.check_text("session_id", name), idle_s


def _not_hiding(failure: object) -> contextlib.AbstractContextManager[None]:
    """The error that ended a block matters more than one from closing the session after it."""
    return contextlib.suppress(SchedulerError) if failure else contextlib.nullcontext()
