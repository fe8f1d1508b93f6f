"""StartProfile and StopProfile. A failure that the caller could not foresee is a reply."""

from collections.abc import Awaitable

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end.control import UNSERVED_PROFILE_FIELDS
from ...worker.control.profiling import ProfileParams
from ...worker.errors import Infeasible
from ...worker.worker import Worker
from .unserved import refuse


async def start(worker: Worker, message: pb.StartProfileRequest) -> pb.ProfileResponse:
    refuse(message, *UNSERVED_PROFILE_FIELDS)
    params = ProfileParams(
        output_dir=message.output_dir,
        activities=message.activities.items,
        start_step=message.start_step,
        num_steps=message.num_steps if message.HasField("num_steps") else None,
        with_stack=message.with_stack or not message.HasField("with_stack"),
        record_shapes=message.record_shapes or not message.HasField("record_shapes"),
        by_stage=message.profile_by_stage,
    )
    return await _reply(worker.profiling.start(params))


async def stop(worker: Worker, _: pb.StopProfileRequest) -> pb.ProfileResponse:
    return await _reply(worker.profiling.stop())


async def _reply(outcome: Awaitable[str]) -> pb.ProfileResponse:
    try:
        return pb.ProfileResponse(success=True, message=await outcome)
    except Infeasible as error:
        return pb.ProfileResponse(message=error.message)
