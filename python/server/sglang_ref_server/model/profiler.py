"""torch's profiler around a runner's steps."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.profiler import record_function

from ..backend import InputError, LoadedModel, ProfileOptions
from ..engine.runner import Outcome, Runner, StepPlan
from .traces import Trace

_log = logging.getLogger(__name__)
# Any caller may start a profile, so one ends by itself, as it does upstream.
_MOST_SECONDS = 600
_MOST_BYTES = 512 << 20
_in_process = threading.Lock()  # torch has one profiler for all the workers of a process.


def profiled(model: LoadedModel) -> LoadedModel:
    runner = ProfiledRunner(model.runner)
    return replace(model, runner=runner, capabilities=replace(model.capabilities, profiler=runner))


class ProfiledRunner:
    """A `Runner` that is also the `Profiler` of the runner that it wraps.

    Only the engine's thread calls it. At most one profile is active, and its failure never fails a
    step.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.capacity = runner.capacity
        self._steps = 0
        self._active: _Profile | None = None
        self._last_words = ""  # This is how the last profile ended, if it did so by itself.

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        return self._runner.read_pages(page_ids)

    def start(self, options: ProfileOptions) -> str:
        if self._active is not None:
            raise InputError("the profiler is running already")
        if options.gpu and not (options.cpu or torch.cuda.is_available()):
            raise InputError("activities: there is no GPU")
        profile = _Profile(options)
        if not _in_process.acquire(blocking=False):
            raise InputError("the profiler is running already, for another worker of this process")
        self._active, self._last_words = profile, ""
        return f"traces go to {options.folder}"

    def stop(self) -> str:
        active, self._active = self._active, None
        if active is None:
            raise InputError(f"the profiler is not running{self._last_words}")
        try:
            active.end_trace()
        finally:
            _in_process.release()
        wrote = f"wrote {', '.join(map(str, active.files))}" if active.files else ""
        if active.failure:
            raise InputError("; ".join(filter(None, (active.failure, wrote))))
        return wrote or "no step ran"

    def tend(self) -> bool:
        if (active := self._active) is None:
            return False
        active.write_if_due()
        if reason := active.reason_to_stop:
            try:
                result = f"it stopped {reason}: {self.stop()}"
            except InputError as error:
                result = f"it stopped: {error}"
            _log.info("the profiler is over; %s", result)
            self._last_words = f"; {result}"
        return not reason

    def run(self, plan: StepPlan) -> list[Outcome]:
        active, number = self._active, self._steps
        self._steps += 1
        if active is None or number < active.options.first_step:
            return self._runner.run(plan)
        phase = "decode" if all(span.decodes for span in plan.spans) else "prefill"
        active.begin_step(phase)
        try:
            with record_function(phase):
                return self._runner.run(plan)
        finally:
            self.tend()


class _Profile:
    """One run of the profiler, from its start to its last trace file.

    With `by_stage`, each change of phase between prefill and decode starts a new file. Otherwise
    all steps count under the phase "".
    """

    def __init__(self, options: ProfileOptions) -> None:
        self.options = options
        self.files: list[Path] = []
        self.failure = ""
        self._name = f"{time.time():.6f}"
        self._steps: Counter[str] = Counter()
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._trace: Trace | None = None
        self._ended_bytes = 0
        self._phase = ""

    @property
    def reason_to_stop(self) -> str:
        """With `by_stage` each phase gets its own count of steps, and decoding comes last."""
        if self.failure:
            return "after a failure"
        if self._steps["decode" if self.options.by_stage else ""] == self.options.steps:
            return f"after {self.options.steps} steps"
        if self._ended_bytes + (self._trace.size if self._trace else 0) >= _MOST_BYTES:
            return f"after {_MOST_BYTES} bytes"
        return f"after {_MOST_SECONDS} s" if time.monotonic() > self._deadline else ""

    def begin_step(self, phase: str) -> None:
        options = self.options
        phase = phase if options.by_stage else ""
        is_wanted = self._steps[phase] != options.steps
        if phase != self._phase or not is_wanted:
            self.end_trace()
        self._phase = phase
        self._steps[phase] += is_wanted
        if is_wanted:
            if self._trace is None:
                name = "-".join(filter(None, (self._name, str(len(self.files)), phase)))
                self._trace = Trace(options.folder / f"{name}.trace.json", options)
            with self._noting_failure(self._trace):
                self._trace.record()

    def write_if_due(self) -> None:
        if self._trace is not None and self._trace.is_due:
            with self._noting_failure(self._trace):
                self._trace.write()

    def end_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            with self._noting_failure(trace):
                trace.write()
            self._ended_bytes += trace.size
            self.files += [trace.path] * bool(trace.size)

    @contextlib.contextmanager
    def _noting_failure(self, trace: Trace) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch's profiler fails in many ways.
            self.failure = f"cannot write {trace.path}: {str(error) or type(error).__name__}"
            _log.error("%s", self.failure)
