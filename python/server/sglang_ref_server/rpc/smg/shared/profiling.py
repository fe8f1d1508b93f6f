"""StartProfile and StopProfile, whose messages every protocol shares."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from sglang_scheduler.proto.sglang import common_pb2 as pb

from ....backend import InputError, ProfileOptions, Profiler
from ....worker import checks
from ....worker.control.paths import confine
from ....worker.deployment import Deployment
from ....worker.engine_client import Worker
from ....worker.errors import invalid, quote

_ACTIVITIES = ("CPU", "GPU", "MEM")


class Profiling:
    def __init__(self, worker: Worker, deployment: Deployment) -> None:
        self._worker, self._deployment = worker, deployment

    async def start(self, message: pb.StartProfileRequest) -> pb.ProfileResponse:
        activities = set(message.activities or ("CPU", "GPU"))
        if unknown := activities.difference(_ACTIVITIES):
            problem = f"{quote(min(unknown))} is not one of {', '.join(_ACTIVITIES)}"
            raise invalid("activities", problem)
        first_step = checks.integer("start_step", message.start_step, 0, 2**31 - 1)
        steps = None
        if message.HasField("num_steps"):
            steps = checks.integer("num_steps", message.num_steps, 1, 2**31 - 1)
        try:
            name, allowed = message.output_dir, self._deployment.allowed_paths
            folder = confine(name, allowed) if name else self._own_folder
            folder.mkdir(parents=True, exist_ok=True)
        except (InputError, OSError) as error:
            return pb.ProfileResponse(success=False, message=f"output_dir: {error}")
        options = ProfileOptions(
            folder=folder,
            first_step=first_step,
            steps=steps,
            cpu=not activities.isdisjoint(("CPU", "MEM")),
            gpu="GPU" in activities,
            memory="MEM" in activities,
            with_stack=message.with_stack or not message.HasField("with_stack"),
            record_shapes=message.record_shapes or not message.HasField("record_shapes"),
            by_stage=message.profile_by_stage,
        )
        return await self._between_steps(lambda profiler: profiler.start(options))

    async def stop(self, _: pb.StopProfileRequest) -> pb.ProfileResponse:
        return await self._between_steps(lambda profiler: profiler.stop())

    @cached_property
    def _own_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="sglang-ref-server-traces-"))

    async def _between_steps(self, action: Callable[[Profiler], str]) -> pb.ProfileResponse:
        if (profiler := self._deployment.capabilities.profiler) is None:
            return pb.ProfileResponse(success=False, message="sim has no model to profile")

        def attempt(_: object) -> pb.ProfileResponse:
            try:
                return pb.ProfileResponse(success=True, message=action(profiler))
            except InputError as error:
                return pb.ProfileResponse(success=False, message=str(error))

        return await self._worker.call(attempt)
