"""The thread that owns the scheduler and the runner."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .events import CacheChange, Cause, Event, Fault
from .runner import Outcome, Runner, StepPlan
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
        # Not SimpleQueue: on Python 3.10 its `get` can take a deadline just passed for no deadline.
        self._inbox: queue.Queue[Callable[[], None] | None] = queue.Queue()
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

        def run() -> None:
            result = command(self._scheduler)
            self.load = self._scheduler.load()  # Whoever gets the result must see its effect.
            future.set_result(result)

        self._inbox.put(run)
        return future

    def _serve(self, deliver: Deliver, crashed: Callable[[], object]) -> None:
        try:
            while self._obey(deliver):
                self._step()
        except BaseException:
            _log.exception("the engine crashed")
            crashed()

    def _obey(self, deliver: Deliver) -> bool:
        """Run commands until a step is due. False means stop."""
        scheduler, ready_since = self._scheduler, None
        while True:
            timeout_s = None
            if not scheduler.can_step:
                ready_since = None
            elif delay_s := scheduler.limits.step_delay_s:
                ready_since = ready_since or time.monotonic()
                timeout_s = max(ready_since + delay_s - time.monotonic(), 0)
            else:
                timeout_s = 0
            if self._inbox.empty():
                self._publish(deliver)
            try:
                command = self._inbox.get(timeout=timeout_s)
            except queue.Empty:
                return True
            if command is None:
                return False
            command()

    def _step(self) -> None:
        plan = self._scheduler.plan()
        self.load = self._scheduler.load()
        self._scheduler.apply(plan, self._run(plan))

    def _run(self, plan: StepPlan) -> list[Outcome]:
        """After a failure each span runs alone, so that only those that caused it fail."""
        try:
            return self._runner.run(plan)
        except Exception as error:
            _log.exception("a step failed")
            failed = Outcome([_fault(error)])
        # Whether these were written is not known, and their sources may have changed.
        in_doubt = {target for _, target in plan.page_copies}
        in_doubt.update(each.page_ids[-1] for each in plan.kv_imports)
        return [
            self._run(StepPlan([span], []))[0]
            if plan.spans[1:] and in_doubt.isdisjoint(span.page_ids)
            else failed
            for span in plan.spans
        ]

    def _publish(self, deliver: Deliver) -> None:
        # The load goes first: whoever sees a request end must not find it still counted.
        self.load = self._scheduler.load()
        now, generated = time.perf_counter(), self.load.generated_tokens
        if not self._scheduler.can_step:
            self._recent.clear()
        self.tokens_per_s = 0.0
        if self._recent:
            then, before = self._recent[0]
            self.tokens_per_s = (generated - before) / (now - then)
        if self._scheduler.can_step:
            self._recent.append((now, generated))
        events, changes = self._scheduler.take_events(), self._scheduler.take_cache_changes()
        if events or changes:
            deliver(events, changes)


def _fault(error: Exception) -> Fault:
    if isinstance(error, MemoryError):
        return Fault(Cause.NO_MEMORY, "the device ran out of memory in this request's step")
    return Fault(Cause.INTERNAL, f"the model step failed with {type(error).__name__}")
