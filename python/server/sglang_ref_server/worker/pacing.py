"""Keeps a quick engine from running far ahead of the event loop."""

import asyncio
import threading

STEPS_AHEAD = 16
_PATIENCE_S = 0.02  # A reader that takes longer holds the engine no more.


class Pacer:
    """Lets the engine hand over a few steps, and then has it wait until they are read.

    Steps that take next to no time would otherwise starve the event loop of the interpreter, and
    run each request alone before the loop could accept the next. Only readers that were waiting
    for those steps count, so one that has fallen behind holds nobody up.

    It belongs to the event loop, which never waits for the engine.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps = threading.Semaphore(STEPS_AHEAD)
        self._unread_steps = 0
        self._readers: set[object] = set()
        self._is_timing = False

    def wait_for_loop(self) -> None:
        """The engine's thread calls this before it hands over a step's events."""
        self._steps.acquire()

    def dispatched(self) -> None:
        """A step's events have reached their backlogs."""
        self._unread_steps += 1
        if not self._readers:
            self._release()
        elif not self._is_timing:
            self._is_timing = True
            self._loop.call_later(_PATIENCE_S, self._stop_waiting)

    def woke(self, reader: object) -> None:
        self._readers.add(reader)

    def caught_up(self, reader: object) -> None:
        self._readers.discard(reader)
        if not self._readers:
            self._release()

    def _stop_waiting(self) -> None:
        self._is_timing = False
        self._readers.clear()
        self._release()

    def _release(self) -> None:
        if self._unread_steps:
            self._steps.release(self._unread_steps)
            self._unread_steps = 0
