"""Keeps a quick engine from running far ahead of the event loop."""

import asyncio
import threading
import time

STEPS_AHEAD = 16
_LONGEST_WAIT_S = 0.2
# The loop is idle if it has worked for less than this share of such a stretch.
_BUSY_SHARE, _STRETCH_S = 0.1, 0.004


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
        self._is_watching = False
        self._released_at = 0.0

    def wait_for_loop(self) -> None:
        """The engine's thread calls this before it hands over a step's events."""
        self._steps.acquire()

    def dispatched(self) -> None:
        """A step's events have reached their backlogs."""
        self._unread_steps += 1
        if not self._readers:
            self.release()
        elif not self._is_watching:
            self._released_at = time.monotonic()
            self._watch()

    def woke(self, reader: object) -> None:
        self._readers.add(reader)

    def caught_up(self, reader: object) -> None:
        self._readers.discard(reader)
        if not self._readers:
            self.release()

    def release(self) -> None:
        """Let the engine go on, whatever is unread."""
        if self._unread_steps:
            self._steps.release(self._unread_steps)
            self._unread_steps, self._released_at = 0, time.monotonic()

    def _watch(self) -> None:
        self._is_watching = True
        self._loop.call_later(_STRETCH_S, self._check, time.thread_time())

    def _check(self, worked_s: float) -> None:
        self._is_watching = False
        is_busy = time.thread_time() - worked_s > _BUSY_SHARE * _STRETCH_S
        if self._readers and is_busy and time.monotonic() < self._released_at + _LONGEST_WAIT_S:
            self._watch()
        else:
            self._readers.clear()
            self.release()
