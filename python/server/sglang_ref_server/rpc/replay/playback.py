"""Sends one recorded answer to one caller."""

import asyncio
import logging
import time
from collections.abc import Callable

from grpc import StatusCode

from sglang_scheduler._recording.endings import SUBSCRIPTIONS

from ...worker.errors import CallError, ErrorKind
from ...worker.scripting.journal import Outcome
from ...worker.timeouts import is_set_within
from ..caller import Context
from .recording import Recorded
from .renaming import Renaming

_log = logging.getLogger(__name__)
# A caller with no deadline gets an error once it has outstayed the recorded one by this long.
_PATIENCE_S = 10.0
# gRPC writes these itself. A refusal's trailers are its only headers, so they may be recorded.
_OF_THE_TRANSPORT = ("content-type", "content-length", "grpc-status", "grpc-message")


class Playback:
    """One live call and the recorded one that answers it. It belongs to the event loop.

    `speed` 1 is the recorded pace, and None is no pace at all.
    """

    def __init__(self, recorded: Recorded, renaming: Renaming, speed: float | None) -> None:
        self.recorded, self._renaming, self._speed = recorded, renaming, speed
        self.is_stalled = False
        self.on_stall: Callable[[bool], None] = lambda _: None
        self.on_end: Callable[[Outcome, str], None] = lambda *_: None
        self._began = time.monotonic()
        self._waits_are_over = asyncio.Event()
        self._error: CallError | None = None

    def hurry(self) -> None:
        """Send the rest at once. A stalled call has no rest, and fails."""
        self._waits_are_over.set()

    def end(self, error: CallError) -> None:
        self._error = self._error or error
        self._waits_are_over.set()

    async def play(self, context: Context) -> None:
        call, number = self.recorded.call, self.recorded.number
        if call.truncated:
            problem = f"call {number} matches, but it was too large to be recorded whole"
            raise CallError(ErrorKind.DATA_LOSS, problem)
        if self.recorded.request.name in SUBSCRIPTIONS and (call.replies or not self._has_status):
            await context.send_initial_metadata(())  # A subscriber waits for these first.
        for index, reply in enumerate(call.replies):
            await self._until(call.reply_times_s[index] if call.reply_times_s else 0)
            if index == len(call.replies) - 1 and self.recorded.is_finished:
                self._note_end()  # A test may read the journal as soon as it has this reply.
            await context.write(self._renaming.reply(reply))
        if not self.recorded.is_finished:
            await self._stall(context)
            problem = f"the recording of call {number} ends here, before the engine had finished"
            raise self._error or CallError(ErrorKind.DATA_LOSS, problem)
        if self._has_status:
            await self._until(call.duration_s or 0)
            self._send_status(context)
        self._note_end()

    @property
    def _has_status(self) -> bool:
        return self.recorded.call.status is not None and not self.recorded.call.abandoned

    async def _until(self, recorded_s: float) -> None:
        # Each time counts from the call's start, so that delays do not add up.
        if self._speed and not self._waits_are_over.is_set():
            left_s = self._began + recorded_s / self._speed - time.monotonic()
            if left_s > 0:
                await is_set_within(left_s, self._waits_are_over)
        if self._error is not None:
            raise self._error

    async def _stall(self, context: Context) -> None:
        """Stay silent, as the engine was when its caller left or the recording stopped."""
        call, patience_s = self.recorded.call, None
        if self.recorded.request.name not in SUBSCRIPTIONS:
            _log.info("call %d stalls, since its recording has no end", self.recorded.number)
            if call.abandoned and context.time_remaining() is None:
                patience_s = (call.duration_s or 0) / min(self._speed or 1, 1) + _PATIENCE_S
        self.is_stalled = True
        self.on_stall(True)
        try:
            await is_set_within(patience_s, self._waits_are_over)
        finally:
            self.is_stalled = False
            self.on_stall(False)

    def _send_status(self, context: Context) -> None:
        call, rename = self.recorded.call, self._renaming.text
        trailers = [
            (key, value if isinstance(value, bytes) else _printable(rename(value)))
            for key, value in call.trailers
            if key not in _OF_THE_TRANSPORT
        ]
        context.set_trailing_metadata(tuple(trailers))
        context.set_code(StatusCode[call.status or "OK"])
        context.set_details(rename(call.details))

    def _note_end(self) -> None:
        call = self.recorded.call
        if self._has_status and call.status != "OK":
            self.on_end("error", self._renaming.text(call.details))
        else:
            self.on_end("finished", "")


def _printable(text: str) -> str:
    """A trailer takes only printable ASCII, and a caller's id may hold anything."""
    return "".join(char if " " <= char <= "~" else "?" for char in text)
