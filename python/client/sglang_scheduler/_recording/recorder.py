"""Appends calls to a recording while they happen."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sglang_scheduler._recording.appending import open_for_appending
from sglang_scheduler._recording.call import Call, Trailers
from sglang_scheduler._recording.file import call_line
from sglang_scheduler._recording.secrets import redacted

MAX_CALL_BYTES = 64 << 20
# A call is written in parts of this size or age. So a huge one takes little memory, and a hung one
# is in the file when the recorder is killed.
PART_BYTES, PART_S = 1 << 20, 1.0
_MESSAGE_OVERHEAD_BYTES = 16  # Empty messages take room too.
_log = logging.getLogger(__name__)


class Recorder:
    """Owns the file of one run. An event loop calls it, and a thread of its own does the writing.

    If a write fails, recording ends and `failure` says why, but the calls themselves go on.
    """

    def __init__(self, path: str | os.PathLike[str], max_call_bytes: int = MAX_CALL_BYTES) -> None:
        self.max_call_bytes = max_call_bytes
        self.calls = 0
        self.failure: OSError | None = None
        self._file = open_for_appending(path)
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._open: dict[int, OpenCall] = {}

    def begin(self, method: str, timeout_s: float | None, keys: Sequence[bytes]) -> "OpenCall":
        """`keys` are the caller's credentials, which must not reach the file."""
        self.calls += 1
        call = self._open[self.calls] = OpenCall(self, self.calls, method, timeout_s, keys)
        return call

    def close(self) -> None:
        """Write the calls that are still open as such, and wait until all is written."""
        for call in list(self._open.values()):
            call.write_part()
        self._open.clear()
        self._thread.shutdown()
        try:
            self._file.close()
        except OSError as error:
            self.failure = self.failure or error

    def write(self, call_id: int, part: Call, keys: Sequence[bytes]) -> "asyncio.Future[None]":
        """The part is written even if whoever waits for it is cancelled."""
        loop = asyncio.get_running_loop()
        if call_id not in self._open:  # The call has ended, or the recorder has.
            done = loop.create_future()
            done.set_result(None)
            return done
        if part.status is not None:
            del self._open[call_id]
        return asyncio.shield(loop.run_in_executor(self._thread, self._append, call_id, part, keys))

    def _append(self, call_id: int, part: Call, keys: Sequence[bytes]) -> None:
        if self.failure is None:
            try:
                self._file.write(call_line(redacted(part, keys), call_id))
                self._file.flush()
            except OSError as error:
                self.failure = error
                _log.error("Calls still pass, but are no longer recorded: %s", error)


class OpenCall:
    """The part of one call that is not written yet. Its methods wait while the disk is behind."""

    def __init__(
        self,
        recorder: Recorder,
        call_id: int,
        method: str,
        timeout_s: float | None,
        keys: Sequence[bytes],
    ) -> None:
        self._recorder, self._id, self._keys = recorder, call_id, keys
        self._began = time.monotonic()
        self._part = Call(method, status=None, started_at=round(time.time(), 6))
        self._part.timeout_s = None if timeout_s is None else round(timeout_s, 3)
        self._call_bytes = self._part_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._write_soon()

    async def add_request(self, message: bytes) -> None:
        await self._add(message, self._part.requests, self._part.request_times_s)

    async def add_reply(self, message: bytes) -> None:
        await self._add(message, self._part.replies, self._part.reply_times_s)

    def end(
        self, status: str, details: str, trailers: Trailers, *, abandoned: bool
    ) -> "asyncio.Future[None]":
        part = self._part
        part.status, part.details, part.trailers = status, details, trailers
        part.abandoned = abandoned
        return self.write_part()

    def write_part(self) -> "asyncio.Future[None]":
        if self._timer is not None:
            self._timer.cancel()
        part, self._part = self._part, Call(self._part.method, status=None)
        part.duration_s = self._elapsed_s()
        self._timer, self._part_bytes = None, 0
        return self._recorder.write(self._id, part, self._keys)

    async def _add(self, message: bytes, messages: list[bytes], times_s: list[float]) -> None:
        if self._call_bytes > self._recorder.max_call_bytes:
            return
        self._call_bytes += len(message)
        self._write_soon()
        if self._call_bytes > self._recorder.max_call_bytes:
            self._part.truncated = True
            return
        messages.append(message)
        times_s.append(self._elapsed_s())
        self._part_bytes += len(message) + _MESSAGE_OVERHEAD_BYTES
        if self._part_bytes >= PART_BYTES:
            await self.write_part()

    def _write_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PART_S, self.write_part)

    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._began, 6)
