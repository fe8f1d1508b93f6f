"""Shares the interpreter between the engine's thread and the event loop."""

import asyncio
import threading
import time

_STEPS_AHEAD = 2
_CROWD = 16  # The threads take turns once this many samples run.
_ENGINE_TURN_S = 0.025
_LOOP_TURN_S_PER_EVENT = 20e-6  # No write is quicker, so the loop does not idle in its turn.
_QUIET_S = 0.005  # A burst of calls is over when none has arrived for this long.
_LONGEST_LOOP_TURN_S = 0.1


class Pacer:
    """Holds back an engine whose steps take next to no time, which would starve the event loop.

    As a rule the engine may be a few steps ahead of the loop. But where the runner is Python too,
    the threads cannot work at once, and the interpreter would change hands at every write. Under
    load they therefore take long turns, in which each finds its data still in the caches. The
    loop's turn goes on while calls keep arriving, so that they run in a few large steps.
    """

    def __init__(self, *, takes_turns: bool) -> None:
        self._loop, self._takes_turns = asyncio.get_running_loop(), takes_turns
        self._steps = threading.Semaphore(_STEPS_AHEAD)
        self._engine_may_go, self._loop_may_go = threading.Semaphore(0), threading.Event()
        self._has_arrivals = False  # The loop owns this, and the engine's thread the next two.
        self._events = 0
        self._turn_ends_at = 0.0

    def note_arrival(self) -> None:
        self._has_arrivals = True

    def wait_for_loop(self, events: int, running: int) -> None:
        """The engine's thread calls this before it hands over a step's events."""
        if not self._takes_turns or running < _CROWD:
            self._loop_may_go.set()
            self._steps.acquire()
            self._loop.call_soon_threadsafe(self._steps.release)
            return
        if time.monotonic() >= self._turn_ends_at:
            self._loop.call_soon_threadsafe(self._begin_loop_turn, self._events)
            self._loop_may_go.set()
            self._engine_may_go.acquire()
            self._events, self._turn_ends_at = 0, time.monotonic() + _ENGINE_TURN_S
        self._events += events

    def _begin_loop_turn(self, events: int) -> None:
        seconds = min(events * _LOOP_TURN_S_PER_EVENT, _LONGEST_LOOP_TURN_S)
        deadline = self._loop.time() + _LONGEST_LOOP_TURN_S
        self._loop.call_later(seconds, self._end_loop_turn, deadline)

    def _end_loop_turn(self, deadline: float) -> None:
        if self._has_arrivals and self._loop.time() < deadline:
            self._has_arrivals = False
            self._loop.call_later(_QUIET_S, self._end_loop_turn, deadline)
            return
        self._loop_may_go.clear()
        self._engine_may_go.release()
        # The limit is for an engine that has nothing more to hand over, or a slow step.
        self._loop_may_go.wait(2 * _ENGINE_TURN_S)
