"""The thread that owns the scheduler and the runner."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .events import CacheChange, Event
from .runner import Runner
from .scheduler import Scheduler

T = TypeVar("T")
Deliver = Callable[[list[Event], list[CacheChange]], object]

_log = logging.getLogger(__name__)
_THROUGHPUT_STEPS = 32


class Engine:
    """Commands come in through a queue and run between steps; events go out once a step."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._recent: deque[tuple[float, int]] = deque(maxlen=_THROUGHPUT_STEPS)
        self._thread: threading.Thread | None = None
        # Replaced whole by the engine thread, so any thread may read them.
        self.load = scheduler.load()
        self.tokens_per_s = 0.0

    def start(self, deliver: Deliver, crashed: Callable[[], object]) -> None:
        """Both callbacks run on the engine thread. `deliver` may wait for its reader's thread."""
        self._thread = threading.Thread(
            target=self._serve, args=(deliver, crashed), name="engine", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._inbox.put(None)
        if self._thread is not None:
            self._thread.join()

    def call(self, command: Callable[[Scheduler], T]) -> "Future[T]":
        future: Future[T] = Future()
        # Marked as running, so a caller who stops waiting cannot withdraw the command.
        future.set_running_or_notify_cancel()
        self._inbox.put(lambda: future.set_result(command(self._scheduler)))
        return future

    def _serve(self, deliver: Deliver, crashed: Callable[[], object]) -> None:
        try:
            while True:
                while self._scheduler.idle or not self._inbox.empty():
                    if self._inbox.empty():
                        self._publish(deliver)
                    command = self._inbox.get()
                    if command is None:
                        return
                    command()
                self._publish(deliver)
                self._step()
        except BaseException:
            _log.exception("the engine crashed")
            crashed()

    def _step(self) -> None:
        plan = self._scheduler.plan()
        self.load = self._scheduler.load()
        try:
            result = self._runner.run(plan)
        except Exception as error:
            _log.exception("a step failed")
            self._scheduler.fail_step(f"the model step failed with {type(error).__name__}")
        else:
            self._scheduler.apply(plan, result)

    def _publish(self, deliver: Deliver) -> None:
        # The load goes first: whoever sees a request end must not find it still counted.
        self.load = self._scheduler.load()
        now, generated = time.perf_counter(), self.load.generated_tokens
        if self._scheduler.idle:
            self._recent.clear()
        self.tokens_per_s = 0.0
        if self._recent:
            then, before = self._recent[0]
            self.tokens_per_s = (generated - before) / (now - then)
        if not self._scheduler.idle:
            self._recent.append((now, generated))
        events, changes = self._scheduler.take_events(), self._scheduler.take_cache_changes()
        if events or changes:
            deliver(events, changes)
