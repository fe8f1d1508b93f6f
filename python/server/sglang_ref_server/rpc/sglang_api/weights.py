"""The RPCs that replace and name the weights."""

from collections.abc import Awaitable
from typing import Any

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...worker import checks, limits
from ...worker.control.groups import GroupParams, TensorSpec
from ...worker.errors import CallError, ErrorKind, invalid
from ...worker.worker import Worker
from .unserved import Hints, refuse

_SELECTORS = ("all", "target")  # There is no draft model.
_Update = pb.UpdateWeightsFromDiskRequest | pb.UpdateWeightsFromDistributedRequest
_NOT_OPEN = pb.WeightUpdateResponse(message="no update is open; call BeginWeightUpdate first")
# The worker's errors start with its own name for the value at fault.
_FIELD_NAMES = {
    "path": "model_path",
    "rank": "rank_offset",
    "tensors": "names, dtypes, shapes",
}


class WeightRpcs:
    """Reports an update that fails as a reply that says why, as SGLang does."""

    def __init__(self, worker: Worker, hints: Hints) -> None:
        self._worker, self._weights, self._hints = worker, worker.weights, hints

    async def set_version(
        self, message: pb.UpdateWeightVersionRequest
    ) -> pb.UpdateWeightVersionResponse:
        version = checks.version("new_version", checks.name("new_version", message.new_version))
        if message.abort_all_requests or not message.HasField("abort_all_requests"):
            self._worker.abort_all()
        await self._weights.set_version(version)
        outcome = f"the weights are now called {version}"
        return pb.UpdateWeightVersionResponse(success=True, message=outcome, new_version=version)

    async def from_disk(
        self, message: pb.UpdateWeightsFromDiskRequest
    ) -> pb.UpdateWeightsFromDiskResponse:
        checks.one_of("load_format", message.load_format or "auto", ("auto", "safetensors"))
        hints = ("is_async", "keep_pause", "recapture_cuda_graph", "token_step", "manifest")
        self._hints.check(message, *hints)
        version = self._begin_update(message)
        problem = await _problem_of(self._weights.from_folder(message.model_path, version))
        return pb.UpdateWeightsFromDiskResponse(
            success=not problem, message=problem or _updated(version), num_paused_requests=[0]
        )

    async def join_group(self, message: pb.InitWeightsUpdateGroupRequest) -> pb.WeightGroupResponse:
        device = self._worker.deployment.backend["device"]
        backend = "nccl" if device.startswith("cuda") else "gloo"
        checks.one_of("backend", message.backend or backend, (backend,))
        params = GroupParams(
            group_name=_group_name(message),
            master_address=message.master_address,
            master_port=message.master_port,
            rank=message.rank_offset,
            world_size=message.world_size,
        )
        problem = await _problem_of(self._weights.join_group(params))
        return pb.WeightGroupResponse(success=not problem, message=problem or "joined the group")

    async def leave_group(
        self, message: pb.DestroyWeightsUpdateGroupRequest
    ) -> pb.WeightGroupResponse:
        problem = await _problem_of(self._weights.leave_group(_group_name(message)))
        return pb.WeightGroupResponse(success=not problem, message=problem or "left the group")

    async def begin(self, message: pb.BeginWeightUpdateRequest) -> pb.WeightUpdateResponse:
        checks.one_of("selector", message.selector or "all", _SELECTORS)
        if self._weights.is_series_open:
            return pb.WeightUpdateResponse(message="an update is open; call EndWeightUpdate first")
        self._weights.is_series_open = True
        return pb.WeightUpdateResponse(success=True, message="the update is open")

    async def from_group(
        self, message: pb.UpdateWeightsFromDistributedRequest
    ) -> pb.WeightUpdateResponse:
        refuse(message, "load_format")
        checks.one_of("selector", message.selector or "all", _SELECTORS)
        checks.count("names", len(message.names), limits.TENSORS)
        if not len(message.names) == len(message.dtypes) == len(message.shapes):
            raise invalid(_FIELD_NAMES["tensors"], "must have the same length")
        if not self._weights.is_series_open:
            return _NOT_OPEN
        columns = zip(message.names, message.dtypes, message.shapes, strict=True)
        specs = [TensorSpec(name, dtype, shape.items) for name, dtype, shape in columns]
        version, group = self._begin_update(message), _group_name(message)
        problem = await _problem_of(self._weights.from_group(group, specs, version))
        return pb.WeightUpdateResponse(success=not problem, message=problem or _updated(version))

    async def end(self, _: pb.EndWeightUpdateRequest) -> pb.WeightUpdateResponse:
        if not self._weights.is_series_open:
            return _NOT_OPEN
        self._weights.is_series_open = False
        return pb.WeightUpdateResponse(success=True, message="the update is closed")

    def _begin_update(self, message: _Update) -> str:
        """Return the new weights' version, which stays as it is unless the caller names one."""
        self._hints.check(message, "torch_empty_cache")
        if message.HasField("flush_cache") and not message.flush_cache:
            self._hints.note("flush_cache")  # KV from other weights is never shared.
        version = checks.version("weight_version", message.weight_version)
        if message.abort_all_requests:
            self._worker.abort_all()
        return version or self._worker.engine.load.weight_version


def _group_name(message: Any) -> str:
    return str(message.group_name) if message.HasField("group_name") else "weight_update_group"


async def _problem_of(work: Awaitable[object]) -> str:
    try:
        await work
    except CallError as error:
        if error.kind is ErrorKind.UNAVAILABLE:
            raise
        field, colon, problem = error.message.partition(": ")
        return _FIELD_NAMES.get(field, field) + colon + problem
    return ""


def _updated(version: str) -> str:
    return f"the weights are updated, and are called {version}"
