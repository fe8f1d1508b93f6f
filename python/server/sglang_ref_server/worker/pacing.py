"""Keeps a quick engine from running far ahead of the event loop."""

import asyncio
import threading
import time

STEPS_AHEAD = 16
_LONGEST_WAIT_S = 0.2  # It counts from the first unread step, so slow steps never wait.
# The loop is idle if it has worked for less than this share of such a stretch.
_BUSY_SHARE, _STRETCH_S = 0.4, 0.004


class Pacer:
    """Lets the engine hand over a few steps, and then has it wait until they are read.

    Steps that take next to no time would otherwise starve the event loop of the interpreter. They
    would also run each request nearly alone, since gRPC accepts only one call for each round of
    writes. The engine waits only for readers that were waiting for those steps, and only while the
    loop is busy, so a slow caller holds nobody up.

    It belongs to the event loop, which never waits for the engine.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps = threading.Semaphore(STEPS_AHEAD)
        self._unread_steps = 0
        self._readers: set[object] = set()
        self._waits_until = 0.0
        self._watch: asyncio.TimerHandle | None = None

    def wait_for_loop(self) -> None:
        """The engine's thread calls this before it hands over a step's events."""
        self._steps.acquire()

    def dispatched(self) -> None:
        """A step's events have reached their backlogs."""
        if not self._unread_steps:
            self._waits_until = time.monotonic() + _LONGEST_WAIT_S
        self._unread_steps += 1
        if not self._readers:
            self._release()
        elif self._unread_steps == STEPS_AHEAD:
            self._wait_if(is_busy=True)

    def woke(self, reader: object) -> None:
        self._readers.add(reader)

    def caught_up(self, reader: object) -> None:
        self._readers.discard(reader)
        if not self._readers:
            self._release()

    def hurry(self) -> None:
        """Let the engine go on, whatever is unread, since it runs no command while it waits."""
        self._loop.call_soon(self._release)  # This follows the steps that are on their way.

    def _release(self) -> None:
        if self._unread_steps:
            self._steps.release(self._unread_steps)
            self._unread_steps = 0
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None

    def _wait_if(self, *, is_busy: bool) -> None:
        if is_busy and time.monotonic() < self._waits_until:
            self._watch = self._loop.call_later(_STRETCH_S, self._end_stretch, time.thread_time())
        else:
            self._readers.clear()
            self._release()

    def _end_stretch(self, worked_s: float) -> None:
        self._wait_if(is_busy=time.thread_time() - worked_s > _BUSY_SHARE * _STRETCH_S)
