"""One worker of `--replay`: it finds each call's answer, and follows the calls that are open."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import grpc

from sglang_scheduler._recording import schemas
from sglang_scheduler._recording.endings import GENERATING

from ...worker import executors, limits
from ...worker.drain import Drain
from ...worker.errors import CallError, ErrorKind
from ...worker.scripting.journal import Journal
from ..caller import Caller, Context
from ..status import status_of
from .journaling import journaled
from .playback import Playback
from .recording import Progress, Recording
from .renaming import Renaming
from .request import Request, read_request

_log = logging.getLogger(__name__)
_COMPUTING = (*GENERATING, "Embed", "OpenAiScore")
_LARGE_BYTES = 64 << 10  # Reading a larger request would hold up the streams.
_BYTES_PER_MESSAGE = 64  # An empty message takes memory too.
_ABORTED = ErrorKind.ABORTED, "the call was aborted"
_STOPPING = ErrorKind.UNAVAILABLE, "the server is shutting down"
# In every protocol, the first field of these replies says "healthy", "serving" or "aborted".
_YES, _NO = b"\x08\x01", b""


class Player:
    """Answers the calls of one port from a recording. It belongs to the event loop.

    A method that no stub knows is played too, if its request has the recorded bytes.
    """

    crashed = False  # It has no engine that could.

    def __init__(self, recording: Recording, speed: float | None, *, keeps_journal: bool) -> None:
        self.recording, self._speed, self._keeps_journal = recording, speed, keeps_journal
        self._progress, self.journal = Progress(recording), Journal()
        self._open: dict[Playback, Request] = {}
        self._drain = Drain()
        self.stopping: asyncio.Event = self._drain.begun
        # A search for the nearest call is slow, and must not keep a large request waiting.
        self._reading, self._searching = executors.Pool(2, "read"), executors.Pool(1, "nearest")
        self._missing_methods: set[str] = set()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    async def serve(self, method: str, stream: AsyncIterator[bytes], context: Context) -> None:
        """Any call is a stream both ways on the wire."""
        try:
            sent = await _gathered(stream)
            request = await self._read(method, sent)
            if (reply := self._own_reply(request)) is not None:
                await context.write(reply)
            else:
                await self._play(request, sent, context)
        except grpc.aio.InternalError:
            return  # The caller left during a write.
        except Exception as error:
            status = status_of(error)
            await context.abort(status.code, status.message)

    def reset(self) -> None:
        """Abort every call, empty the journal, and start the recording over."""
        self._end_all(_ABORTED)
        self.journal.changed.set()
        self._progress, self.journal = Progress(self.recording), Journal()

    def release_stalls(self) -> int:
        stalled = [playback for playback in self._open if playback.is_stalled]
        for playback in stalled:
            playback.hurry()
        return len(stalled)

    async def drain(self, timeout_s: float) -> None:
        self.stopping.set()
        for playback in self._open:
            if not playback.recorded.is_finished:  # It would only ever time out.
                playback.end(CallError(*_STOPPING))
        await self._drain.wait(timeout_s)
        self._end_all(_STOPPING)

    def cut_drain_short(self) -> None:
        self._drain.cut_short()

    async def _read(self, method: str, sent: list[bytes]) -> Request:
        read = partial(read_request, method, sent, self.recording.protocol, is_live=True)
        is_large = sum(map(len, sent)) > _LARGE_BYTES
        return await executors.run(self._reading, read) if is_large else read()

    def _own_reply(self, request: Request) -> bytes | None:
        """Answer for what happens now, on which the recording may have nothing to say."""
        if request.name in ("HealthCheck", "Check") and self._is_served(request):
            if self.stopping.is_set():
                return _NO
            return None if self.recording.matches(request) else _YES
        if request.name == "Abort" and self._is_served(request) and request.kind:
            is_news = self._abort(request)
            if is_news or not self.recording.matches(request):
                tells = "success" in _reply_fields(request.method, self.recording.protocol)
                return _YES if is_news and tells else _NO
        return None

    def _is_served(self, request: Request) -> bool:
        if self.recording.refusal(request.method):
            return False
        is_of_protocol = schemas.split(request.method)[0] in self.recording.services
        return self.recording.has(request.method) or (is_of_protocol and request.kind is not None)

    def _abort(self, abort: Request) -> bool:
        """Return whether it has ended a call that ran to its end when it was recorded."""
        assert abort.kind is not None
        is_for_all = any(getattr(abort.kind.FromString(m), "abort_all", 0) for m in abort.messages)
        named, is_news = set(abort.ids), False
        for playback, request in self._open.items():
            if request.name in _COMPUTING and (is_for_all or not named.isdisjoint(request.ids)):
                if self.recording.was_aborted(playback.recorded):
                    playback.hurry()  # Its last messages are the engine's own answer to an Abort.
                else:
                    playback.end(CallError(*_ABORTED))
                    is_news = True
        return is_news

    async def _play(self, request: Request, sent: list[bytes], context: Context) -> None:
        journal = self.journal if self._keeps_journal else None
        with journaled(journal, request, sent, Caller(context, 0, b"")) as follow:
            if self.stopping.is_set() and request.name in _COMPUTING:
                raise CallError(*_STOPPING)
            if (recorded := self._progress.take(request)) is None:
                raise await self._why_no_match(request)
            renaming = Renaming(recorded.request, request, self.recording.protocol)
            playback = Playback(recorded, renaming, self._speed)
            follow(playback)
            with self._kept_open(playback, request):
                await playback.play(context)

    async def _why_no_match(self, request: Request) -> CallError:
        error = await executors.run(self._searching, partial(self.recording.why_no_match, request))
        # Clients try RPCs that they can do without, and gateways poll them.
        is_repeat = error.kind is ErrorKind.UNSUPPORTED and request.method in self._missing_methods
        if error.kind is ErrorKind.UNSUPPORTED and request.kind is not None:
            self._missing_methods.add(request.method)
        if not is_repeat:
            _log.warning("%s", error.message)
        return error

    @contextlib.contextmanager
    def _kept_open(self, playback: Playback, request: Request) -> Iterator[None]:
        if self.stopping.is_set() and not playback.recorded.is_finished:
            playback.end(CallError(*_STOPPING))
        self._open[playback], end_delay = request, self._drain.delay()
        try:
            yield
        finally:
            del self._open[playback]
            end_delay()

    def _end_all(self, why: tuple[ErrorKind, str]) -> None:
        for playback in self._open:
            playback.end(CallError(*why))


def _reply_fields(method: str, protocol: str) -> Any:
    types = schemas.message_types(method, protocol)
    return types[1].DESCRIPTOR.fields_by_name if types else ()


async def _gathered(stream: AsyncIterator[bytes]) -> list[bytes]:
    sent, size = [], 0
    async for data in stream:
        sent.append(data)
        size += len(data) + _BYTES_PER_MESSAGE
        if size > limits.MESSAGE_BYTES + _BYTES_PER_MESSAGE:
            problem = f"the call's messages pass the limit of {limits.MESSAGE_BYTES} bytes"
            raise CallError(ErrorKind.EXHAUSTED, problem)
    return sent
