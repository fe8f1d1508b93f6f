"""torch's profiler around a runner's steps."""

import contextlib
import logging
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ..backend import InputError, LoadedModel, ProfileOptions
from ..engine.runner import Outcome, Runner, StepPlan

_log = logging.getLogger(__name__)
# A trace grows in memory until it is written, so a profile ends by itself, as it does upstream.
_MOST_SECONDS = 600


def profiled(model: LoadedModel) -> LoadedModel:
    runner = ProfiledRunner(model.runner)
    return replace(model, runner=runner, capabilities=replace(model.capabilities, profiler=runner))


class ProfiledRunner:
    """A `Runner` that is also the `Profiler` of the runner that it wraps.

    Only the engine's thread calls it, and at most one profile is active.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.capacity = runner.capacity
        self._steps = 0
        self._active: _Profile | None = None

    def start(self, options: ProfileOptions) -> str:
        if self._active is not None:
            raise InputError("the profiler is running already")
        if options.gpu and not (options.cpu or torch.cuda.is_available()):
            raise InputError("activities: there is no GPU")
        self._active = _Profile(options)
        return f"traces go to {options.folder}"

    def stop(self) -> str:
        active, self._active = self._active, None
        if active is None:
            raise InputError("the profiler is not running")
        active.write()
        if active.failure:
            raise InputError(active.failure)
        return f"wrote {', '.join(map(str, active.files))}" if active.files else "no step ran"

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
            if active.is_over:
                with contextlib.suppress(InputError):  # The failure has been logged already.
                    _log.info("the profiler stopped: %s", self.stop())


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
        self._trace: profile | None = None
        self._phase = ""

    @property
    def is_over(self) -> bool:
        """With `by_stage` each phase gets its own count of steps, and decoding comes last."""
        counted = self._steps["decode" if self.options.by_stage else ""]
        return counted == self.options.steps or time.monotonic() > self._deadline

    def begin_step(self, phase: str) -> None:
        options = self.options
        phase = phase if options.by_stage else ""
        is_wanted = self._steps[phase] != options.steps
        if phase != self._phase or not is_wanted:
            self.write()
        self._phase = phase
        self._steps[phase] += is_wanted
        if is_wanted and self._trace is None:
            activities = [ProfilerActivity.CPU] * options.cpu
            activities += [ProfilerActivity.CUDA] * (options.gpu and torch.cuda.is_available())
            self._trace = profile(
                activities=activities,
                with_stack=options.with_stack,
                record_shapes=options.record_shapes,
                profile_memory=options.memory,
            )
            self._trace.start()

    def write(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        parts = (self._name, str(len(self.files)), self._phase)
        path = self.options.folder / f"{'-'.join(filter(None, parts))}.trace.json"
        try:
            trace.stop()
            trace.export_chrome_trace(str(path))
            path.stat()  # torch only logs a failure to write.
            self.files.append(path)
        except (OSError, RuntimeError) as error:
            self.failure = f"cannot write {path}: {error}"
            _log.error("%s", self.failure)
