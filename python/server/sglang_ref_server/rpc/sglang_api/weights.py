"""The RPCs that replace and name the weights."""

from collections.abc import Awaitable
from typing import Any

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end import weights
from ...worker.control.groups import GroupParams, TensorSpec
from ...worker.errors import Infeasible
from ...worker.worker import Worker
from .unserved import Hints

_Update = pb.UpdateWeightsFromDiskRequest | pb.UpdateWeightsFromDistributedRequest
_NOT_OPEN = pb.WeightUpdateResponse(message="no update is open; call BeginWeightUpdate first")


class WeightRpcs:
    """Reports an update that fails as a reply that says why, as SGLang does."""

    def __init__(self, worker: Worker, hints: Hints) -> None:
        self._worker, self._calls, self._hints = worker, weights.WeightCalls(worker), hints

    async def set_version(
        self, message: pb.UpdateWeightVersionRequest
    ) -> pb.UpdateWeightVersionResponse:
        version = message.new_version
        aborts = message.abort_all_requests or not message.HasField("abort_all_requests")
        outcome = await _outcome(self._calls.set_version(version, abort_all_requests=aborts))
        return pb.UpdateWeightVersionResponse(**outcome, new_version=version)

    async def from_disk(
        self, message: pb.UpdateWeightsFromDiskRequest
    ) -> pb.UpdateWeightsFromDiskResponse:
        self._hints.check(message, *weights.DISK_HINTS)
        outcome = await _outcome(self._calls.from_disk(message.model_path, self._options(message)))
        return pb.UpdateWeightsFromDiskResponse(**outcome, num_paused_requests=[0])

    async def join_group(self, message: pb.InitWeightsUpdateGroupRequest) -> pb.WeightGroupResponse:
        params = GroupParams(
            group_name=_group_name(message),
            master_address=message.master_address,
            master_port=message.master_port,
            rank=message.rank_offset,
            world_size=message.world_size,
            backend=message.backend,
        )
        return pb.WeightGroupResponse(**await _outcome(self._calls.join_group(params)))

    async def leave_group(
        self, message: pb.DestroyWeightsUpdateGroupRequest
    ) -> pb.WeightGroupResponse:
        outcome = await _outcome(self._calls.leave_group(_group_name(message)))
        return pb.WeightGroupResponse(**outcome)

    async def begin(self, message: pb.BeginWeightUpdateRequest) -> pb.WeightUpdateResponse:
        return pb.WeightUpdateResponse(**await _outcome(self._calls.begin(message.selector)))

    async def from_group(
        self, message: pb.UpdateWeightsFromDistributedRequest
    ) -> pb.WeightUpdateResponse:
        weights.check_selector(message.selector)
        weights.check_columns(len(message.names), len(message.dtypes), len(message.shapes))
        if not self._worker.weights.is_series_open:
            return _NOT_OPEN
        columns = zip(message.names, message.dtypes, message.shapes, strict=True)
        specs = [TensorSpec(name, dtype, shape.items) for name, dtype, shape in columns]
        update = self._calls.from_group(_group_name(message), specs, self._options(message))
        return pb.WeightUpdateResponse(**await _outcome(update))

    async def end(self, _: pb.EndWeightUpdateRequest) -> pb.WeightUpdateResponse:
        return pb.WeightUpdateResponse(**await _outcome(self._calls.end()))

    def _options(self, message: _Update) -> weights.UpdateOptions:
        self._hints.check(message, *weights.UPDATE_HINTS)
        if message.HasField("flush_cache") and not message.flush_cache:
            self._hints.note("flush_cache")  # KV from other weights is never shared.
        return weights.UpdateOptions(
            load_format=message.load_format,
            weight_version=message.weight_version,
            abort_all_requests=message.abort_all_requests,
        )


def _group_name(message: Any) -> str:
    return str(message.group_name) if message.HasField("group_name") else weights.DEFAULT_GROUP


async def _outcome(call: Awaitable[str]) -> dict[str, Any]:
    try:
        return {"success": True, "message": await call}
    except Infeasible as error:
        return {"success": False, "message": error.message}
