"""Shares the interpreter between the engine's thread and the event loop."""

import asyncio
import threading
import time

_STEPS_AHEAD = 2
_CROWD = 8  # The threads take turns once this many requests run.
_ENGINE_TURN_S = 0.03
_LOOP_TURN_S, _LOOP_TURN_WITH_ARRIVALS_S = 0.02, 0.2
# The loop's turn ends early once it has worked for less than this share of such a stretch.
_BUSY_SHARE, _STRETCH_S = 0.25, 0.002


class Pacer:
    """Holds back an engine whose steps take next to no time, which would starve the event loop.

    As a rule the engine may be a few steps ahead of the loop. But where the runner is Python too,
    the threads cannot work at once, and the interpreter would change hands at every write. Under
    load they therefore take long turns, in which each finds its data still in the caches. While
    calls arrive the loop's turn is longer, so that they run together in few steps: gRPC accepts
    calls slowly while it has messages to write.
    """

    def __init__(self, *, takes_turns: bool) -> None:
        self._loop, self._takes_turns = asyncio.get_running_loop(), takes_turns
        self._steps = threading.Semaphore(_STEPS_AHEAD)
        self._engine_may_go, self._loop_may_go = threading.Semaphore(0), threading.Event()
        self._turn_ends_at = 0.0  # The engine's thread owns this.
        self._last_arrival_at = 0.0

    def note_arrival(self) -> None:
        self._last_arrival_at = time.monotonic()

    def wait_for_loop(self, running: int) -> None:
        """The engine's thread calls this before it hands over a step's events."""
        if not self._takes_turns or running < _CROWD:
            self._loop_may_go.set()
            self._steps.acquire()
            self._loop.call_soon_threadsafe(self._steps.release)
        elif (now := time.monotonic()) >= self._turn_ends_at:
            self._loop.call_soon_threadsafe(self._begin_stretch, now)
            self._loop_may_go.set()
            self._engine_may_go.acquire()
            self._turn_ends_at = time.monotonic() + _ENGINE_TURN_S

    def _begin_stretch(self, turn_began_at: float) -> None:
        self._loop.call_later(_STRETCH_S, self._end_stretch, time.thread_time(), turn_began_at)

    def _end_stretch(self, worked_s: float, turn_began_at: float) -> None:
        is_busy = time.thread_time() - worked_s > _BUSY_SHARE * _STRETCH_S
        has_arrivals = self._last_arrival_at > turn_began_at - 2 * _ENGINE_TURN_S
        turn_s = _LOOP_TURN_WITH_ARRIVALS_S if has_arrivals else _LOOP_TURN_S
        if is_busy and time.monotonic() < turn_began_at + turn_s:
            self._begin_stretch(turn_began_at)
            return
        self._loop_may_go.clear()
        self._engine_may_go.release()
        # The limit is for an engine that has nothing more to hand over, or a slow step.
        self._loop_may_go.wait(2 * _ENGINE_TURN_S)
