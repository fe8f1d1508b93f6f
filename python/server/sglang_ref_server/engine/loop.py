"""The thread that owns the scheduler and the runner."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ..cancellation import Cancelled
from .events import CacheChange, Cause, Event, Fault
from .load import SampledLoad
from .probe import DeviceProbe
from .runner import Outcome, Runner, Span, StepPlan
from .scheduler import Scheduler

T = TypeVar("T")
Deliver = Callable[[list[Event], list[CacheChange]], object]

STOPPED, CRASHED = "the engine has stopped", "the engine crashed"

_log = logging.getLogger(__name__)
_THROUGHPUT_STEPS = 32


class EngineStoppedError(Exception):
    """The command did not run, because the engine has stopped or crashed."""


class FatalError(Exception):
    """A command raises this when it has left the model half changed. The engine then crashes."""


class _Command(NamedTuple):
    run: Callable[[Scheduler], Any]
    future: "Future[Any] | None"


class Engine:
    """Runs steps on a thread of its own, which alone touches the scheduler and the runner.

    Any thread may send a command, and commands run in order between two steps. Every future that
    `call` returns is completed, also when the engine stops first. Events go out once a step.

    With `overlaps` and an asynchronous runner, a decode step is begun first. The last step's events
    go out, and the next step is planned ahead, while the device computes.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlaps: bool = True) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._overlaps = overlaps and runner.capacity.is_asynchronous
        self._has_planned_ahead = False  # It was in the last step, and no wait has come since.
        self._repeats_steps = runner.capacity.abilities.repeats_steps
        self.read_pages = runner.read_pages  # Only the engine's thread may call it.
        self._probe = DeviceProbe(runner, scheduler.limits.max_length)
        # On Python 3.10, SimpleQueue's `get` can take a deadline just passed for no deadline.
        self._inbox: queue.Queue[_Command | None] = queue.Queue()
        self._inbox_lock = threading.Lock()
        self._stopped_because: str | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=_THROUGHPUT_STEPS)
        self._thread: threading.Thread | None = None
        # The engine's thread replaces these two whole, so any thread may read them.
        self.load = scheduler.load()
        self.tokens_per_s = 0.0
        self.sampled_load: SampledLoad | None = None  # If this is set, it sees every step.

    def start(self, deliver: Deliver, crashed: Callable[[], object]) -> None:
        """Both callbacks run on the engine thread. `deliver` may wait for its reader's thread."""
        self._thread = threading.Thread(
            target=self._serve, args=(deliver, crashed), name="engine", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Let the commands that were sent so far run, and wait for the thread to end."""
        self._inbox.put(None)
        if self._thread is not None:
            self._thread.join()
        self._fail_commands(STOPPED)

    def call(self, command: Callable[[Scheduler], T]) -> "Future[T]":
        """The future gets the command's result or its exception, and the engine goes on.

        Cancelling the future withdraws the command, unless it has begun.
        """
        future: Future[T] = Future()
        if reason := self._send(_Command(command, future)):
            future.set_exception(EngineStoppedError(reason))
        return future

    def post(self, command: Callable[[Scheduler], object]) -> None:
        """Send a command that nobody waits for. With nobody to tell, its exception is fatal."""
        self._send(_Command(command, None))

    def _send(self, command: _Command) -> str | None:
        with self._inbox_lock:
            if self._stopped_because is None:
                self._inbox.put(command)
            return self._stopped_because

    def _fail_commands(self, reason: str) -> None:
        with self._inbox_lock:
            reason = self._stopped_because = self._stopped_because or reason
        with contextlib.suppress(queue.Empty):
            while True:
                future = (command := self._inbox.get_nowait()) and command.future
                if future and future.set_running_or_notify_cancel():
                    future.set_exception(EngineStoppedError(reason))

    def _serve(self, deliver: Deliver, crashed: Callable[[], object]) -> None:
        try:
            while self._run_commands(deliver):
                self._step(deliver)
        except BaseException:
            _log.exception(CRASHED)
            crashed()
            self._fail_commands(CRASHED)

    def _run_commands(self, deliver: Deliver) -> bool:
        """Run commands until a step or a probe is due. Return False if the engine is to stop."""
        scheduler, ready_since, has_answered = self._scheduler, None, False
        while True:
            if not scheduler.can_step:
                ready_since = None
                timeout_s = None if self.load.suspensions else self._probe.due_in_s
            elif delay_s := scheduler.limits.step_delay_s:
                ready_since = ready_since or time.monotonic()
                timeout_s = max(ready_since + delay_s - time.monotonic(), 0)
            else:
                timeout_s = 0
            goes_on = scheduler.can_step and not scheduler.limits.step_delay_s
            self._has_planned_ahead &= goes_on
            if self._inbox.empty():
                self._note_load()
                # Whoever has an answer acts on it, and may use an aborted request's id again.
                if has_answered or not (self._overlaps and goes_on):
                    self._send_events(deliver)
            try:
                command = self._inbox.get(timeout=timeout_s)
            except queue.Empty:
                return True
            if command is None:
                return False
            self._execute(command)
            has_answered |= command.future is not None
            del command  # An idle engine would keep its result, which may be a large tensor.

    def _execute(self, command: _Command) -> None:
        run, future = command
        if future is not None and not future.set_running_or_notify_cancel():
            return
        try:
            try:
                result = run(self._scheduler)
            finally:
                self.load = self._scheduler.load()  # Whoever hears back must see the effect.
        except BaseException as error:
            if future is None:
                raise
            if isinstance(error, Cancelled):  # Its frames may have weights that were never used.
                error.__traceback__ = None
            is_expected = isinstance(error, Exception | Cancelled)
            future.set_exception(error if is_expected else FatalError())
            if isinstance(error, FatalError) or not is_expected:
                raise
        else:
            if future is not None:
                future.set_result(result)

    def _step(self, deliver: Deliver) -> None:
        if not self._scheduler.can_step:
            self._probe.repeat()
            return
        plan = self._scheduler.plan()
        self.load = self._scheduler.load()
        failed: list[Span] = []
        with self._overlapped(plan, deliver) if self._overlaps else contextlib.nullcontext():
            outcomes = self._run(plan, failed)
        self._probe.after_step(failed)
        if failed[1:] and not self._repeats_steps:  # Whose fault it was is not known yet.
            self._scheduler.recompute(plan)
        else:
            self._scheduler.apply(plan, outcomes)

    @contextlib.contextmanager
    def _overlapped(self, plan: StepPlan, deliver: Deliver) -> Iterator[None]:
        """Give the plan the work to be done while it runs, and see that the events do go out."""
        only_decodes = _only_decodes_freely(plan)
        plan.is_ahead, self._has_planned_ahead = self._has_planned_ahead and only_decodes, False
        if not only_decodes:  # The runner may be busy for long before it waits.
            self._send_events(deliver)
        errors: list[Exception] = []

        def meanwhile() -> None:
            try:
                self._scheduler.plan_ahead()  # This comes first, as the reader will want the GIL.
                self._has_planned_ahead = True
                self._send_events(deliver)
            except Exception as error:  # It must not pass for a failure of the step.
                errors.append(error)

        plan.meanwhile = meanwhile
        yield
        if errors:
            raise errors[0]
        self._send_events(deliver)  # The runner may have failed before it came to wait.

    def _run(self, plan: StepPlan, failed: list[Span]) -> list[Outcome]:
        """After a failure each span runs alone, if it may, so that only the culprits fail."""
        try:
            return self._runner.run(plan)
        except Exception as error:
            _log.exception("a step failed")
            failure = Outcome([_fault(error)])
        # Whether these were written is not known, and their sources may have changed.
        in_doubt = {target for _, target in plan.page_copies}
        imports = {each.page_ids[-1]: [each] for each in plan.kv_imports}  # They can be repeated.
        outcomes = []
        for span in plan.spans:
            if self._repeats_steps and plan.spans[1:] and in_doubt.isdisjoint(span.page_ids):
                own = imports.get(span.page_ids[-1], [])
                outcomes += self._run(StepPlan([span], [], own), failed)
            else:
                outcomes.append(failure)
                failed.append(span)
        return outcomes

    def _note_load(self) -> None:
        # The load goes first: whoever sees a request end must not find it still counted.
        self.load = self._scheduler.load()
        if self.sampled_load is not None:
            self.sampled_load.observe(self.load)
        now, generated = time.perf_counter(), self.load.generated_tokens
        if not self._scheduler.can_step:
            self._recent.clear()
        self.tokens_per_s = 0.0
        if self._recent:
            then, before = self._recent[0]
            self.tokens_per_s = (generated - before) / (now - then)
        if self._scheduler.can_step:
            self._recent.append((now, generated))

    def _send_events(self, deliver: Deliver) -> None:
        events, changes = self._scheduler.take_events(), self._scheduler.take_cache_changes()
        if events or changes:
            deliver(events, changes)


def _only_decodes_freely(plan: StepPlan) -> bool:
    if not all(span.decodes for span in plan.others):
        return False
    picks = (*plan.batch.picks.values(), *(span.picks[0] for span in plan.others))
    return all(pick.process is None and pick.allowed is None for pick in picks)


def _fault(error: Exception) -> Fault:
    if isinstance(error, MemoryError):
        return Fault(Cause.NO_MEMORY, "the device ran out of memory in this request's step")
    return Fault(Cause.INTERNAL, f"the model step failed with {type(error).__name__}")
