"""Starting and stopping the model's profiler."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ...backend import InputError, ProfileOptions, Profiler
from .. import checks
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, Infeasible, invalid
from .paths import confine

T = TypeVar("T")

_ACTIVITIES = ("CPU", "GPU", "MEM")
_TENDING_S = 0.2


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfileParams:
    output_dir: str = ""
    activities: Sequence[str] = ()  # With none, the CPU and the GPU are traced.
    start_step: int = 0
    num_steps: int | None = None
    with_stack: bool = True
    record_shapes: bool = True
    by_stage: bool = False


class Profiling:
    """Checks a profile's options on the event loop, and calls the profiler between two steps.

    `start` and `stop` return a sentence on what they did, or raise `Infeasible`.
    """

    def __init__(self, engine: EngineClient, deployment: Deployment) -> None:
        self._engine, self._deployment = engine, deployment
        self._tending: asyncio.Task[None] | None = None

    async def start(self, params: ProfileParams) -> str:
        activities = sorted(set(params.activities or ("CPU", "GPU")))
        for activity in activities:
            checks.one_of("activities", activity, _ACTIVITIES)
        first_step = checks.integer("start_step", params.start_step, 0, 2**31 - 1)
        if params.num_steps is not None:
            checks.integer("num_steps", params.num_steps, 1, 2**31 - 1)
        options = ProfileOptions(
            folder=self._folder(params.output_dir),
            first_step=first_step,
            steps=params.num_steps,
            cpu="CPU" in activities or "MEM" in activities,
            gpu="GPU" in activities,
            memory="MEM" in activities,
            with_stack=params.with_stack,
            record_shapes=params.record_shapes,
            by_stage=params.by_stage,
        )
        try:
            return await self._between_steps(lambda profiler: profiler.start(options))
        finally:  # The profile may have begun although the caller has left.
            if self._tending is not None:
                self._tending.cancel()
            self._tending = asyncio.create_task(self._tend())

    async def stop(self) -> str:
        return await self._between_steps(lambda profiler: profiler.stop())

    async def close(self) -> None:
        """Write the rest of a profile that is still running."""
        if self._tending is not None:
            self._tending.cancel()
            with contextlib.suppress(CallError):
                await self.stop()

    async def _tend(self) -> None:
        with contextlib.suppress(CallError):
            while await self._between_steps(lambda profiler: profiler.tend()):
                await asyncio.sleep(_TENDING_S)

    def _folder(self, name: str) -> Path:
        try:
            folder = confine(name, self._deployment.allowed_paths) if name else self._default_folder
            folder.mkdir(parents=True, exist_ok=True)
        except (InputError, OSError) as error:
            raise invalid("output_dir", str(error), Infeasible) from None
        return folder

    @cached_property
    def _default_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="sglang-ref-server-traces-"))

    async def _between_steps(self, action: Callable[[Profiler], T]) -> T:
        if (profiler := self._deployment.capabilities.profiler) is None:
            raise Infeasible(ErrorKind.WRONG_STATE, "sim has no model to profile")
        try:
            return await self._engine.call(lambda _: action(profiler))
        except InputError as error:
            raise Infeasible(ErrorKind.WRONG_STATE, str(error)) from None
