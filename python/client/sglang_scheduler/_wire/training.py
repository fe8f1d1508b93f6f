"""The calls of proto/admin.proto that a training loop makes."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from google.protobuf.message import Message

from sglang_scheduler import _checks
from sglang_scheduler._checks import check_text, flag, integer
from sglang_scheduler._input.tensors import Named
from sglang_scheduler._input.training import Group
from sglang_scheduler._input.training import version as checked_version
from sglang_scheduler._wire.admin import admin_rpc
from sglang_scheduler._wire.control import Control
from sglang_scheduler._wire.rpc import Rpc, parse
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.admin import admin_pb2 as pb
from sglang_scheduler.training import PauseMode, Settings, State, Weight

_SETTINGS: Mapping[str, _checks.Check] = {
    "max_running_requests": integer(1),
    "max_queued_requests": integer(0),
    "chunked_prefill_size": integer(1),
    "step_delay_s": _checks.number(0, math.inf, "at least 0"),
    "log_level": check_text,
}


class OwnControl(Control):
    """The calls that real engines have too."""

    protocol, counts_versions = "admin", True

    def pause(self, mode: PauseMode) -> Rpc[None]:
        return _command("Pause", pb.PauseRequest(mode=mode), pb.PauseResponse)

    def resume(self) -> Rpc[None]:
        return _command("Resume", pb.ResumeRequest(), pb.ResumeResponse)

    def start_expert_record(self) -> Rpc[None]:
        request = pb.ExpertRecordRequest()
        return admin_rpc("StartExpertRecord", request, pb.ExpertRecordResponse, lambda _: None)

    def stop_expert_record(self) -> Rpc[None]:
        request = pb.ExpertRecordRequest()
        return admin_rpc("StopExpertRecord", request, pb.ExpertRecordResponse, lambda _: None)

    def dump_expert_record(self) -> Rpc[str | None]:
        request, reply = pb.ExpertRecordRequest(), pb.DumpExpertRecordResponse
        return admin_rpc("DumpExpertRecord", request, reply, lambda dumped: dumped.path)

    def abort_all(self) -> Rpc[None]:
        return _command("AbortAll", pb.AbortAllRequest(), pb.AbortAllResponse)

    def set_version(self, version: str) -> Rpc[str]:
        return _update("SetWeightVersion", pb.SetWeightVersionRequest(version=version))

    def release_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        request = pb.MemoryRequest(weights=weights, kv_cache=kv_cache)
        return _command("ReleaseMemory", request, pb.MemoryResponse)

    def resume_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        request = pb.MemoryRequest(weights=weights, kv_cache=kv_cache)
        return _command("ResumeMemory", request, pb.MemoryResponse)

    def update_from_folder(self, path: str, version: str) -> Rpc[str]:
        request = pb.UpdateWeightsFromFolderRequest(path=path, version=version)
        return _update("UpdateWeightsFromFolder", request)

    def init_group(self, group: Group) -> Rpc[None]:
        request = pb.InitWeightsGroupRequest(
            master_address=group.master_address,
            master_port=group.master_port,
            rank=group.rank,
            world_size=group.world_size,
            group_name=group.name,
            timeout_s=group.timeout_s,
            backend=group.backend or "",
        )
        return _command("InitWeightsGroup", request, pb.InitWeightsGroupResponse)

    def probe(self) -> Rpc[Any]:
        return state()

    def update_from_group(
        self, tensors: Sequence[Named], group_name: str, version: str
    ) -> Rpc[str]:
        request = pb.UpdateWeightsFromGroupRequest(group_name=group_name, version=version)
        for each in tensors:
            request.tensors.add(name=each.name, dtype=each.dtype, shape=each.shape)
        return _update("UpdateWeightsFromGroup", request)

    def destroy_group(self, group_name: str) -> Rpc[None]:
        request = pb.DestroyWeightsGroupRequest(group_name=group_name)
        return _command("DestroyWeightsGroup", request, pb.DestroyWeightsGroupResponse)


def update(version: str | None) -> Rpc[str]:
    """Describe the first message of an update. `weights_upload` makes the rest."""
    return _update("UpdateWeights", pb.UpdateWeightsRequest(version=checked_version(version)))


def weights_upload(data: Iterator[bytes]) -> Iterator[bytes]:
    return _upload(pb.UpdateWeightsRequest, data)


def update_from_urls(urls: str | Sequence[str], version: str | None) -> Rpc[str]:
    given = [urls] if isinstance(urls, str) else _checks.listed("urls", urls)
    checked = [check_text("urls", url) for url in given]
    request = pb.UpdateWeightsFromUrlsRequest(urls=checked, version=checked_version(version))
    return _update("UpdateWeightsFromUrls", request)


def get_weight(name: str) -> Rpc[list[bytes]]:
    """Describe a call for the pieces that `join_weight` takes. Their total size has no limit."""
    request = pb.GetWeightRequest(name=check_text("name", name))
    rpc: Rpc[Any] = _command("GetWeight", request, pb.GetWeightResponse)
    return dataclasses.replace(rpc, decode=list, max_reply_bytes=sys.maxsize)


def join_weight(replies: list[bytes]) -> Weight:
    if not replies or not (spec := parse(pb.GetWeightResponse, replies[0]).spec).name:
        raise ProtocolError("GetWeight did not begin with the weight's name, type and shape")
    data = bytearray()
    while replies:  # Each piece is let go as it is copied.
        data += parse(pb.GetWeightResponse, replies.pop(0)).data
    return Weight(name=spec.name, dtype=spec.dtype, shape=tuple(spec.shape), data=data)


def checksum() -> Rpc[str]:
    request, reply = pb.GetWeightsChecksumRequest(), pb.GetWeightsChecksumResponse
    return admin_rpc("GetWeightsChecksum", request, reply, lambda digest: digest.sha256)


def load_adapter(name: str, config: object, pinned: bool) -> Rpc[None]:
    """Describe the first message of an adapter. `adapter_upload` makes the rest."""
    request = pb.LoadAdapterRequest(
        name=check_text("name", name),
        config_json=_config_json(config),
        pinned=flag("pinned", pinned),
    )
    return _command("LoadAdapter", request, pb.LoadAdapterResponse)


def adapter_upload(data: Iterator[bytes]) -> Iterator[bytes]:
    return _upload(pb.LoadAdapterRequest, data)


def state() -> Rpc[State]:
    return admin_rpc("GetState", pb.GetStateRequest(), pb.State, _state)


def set_state(settings: Mapping[str, object]) -> Rpc[State]:
    if unknown := sorted(settings.keys() - _SETTINGS.keys()):
        raise TypeError(f"{unknown[0]} is not a setting; they are {', '.join(_SETTINGS)}")
    request = pb.Settings(**{name: _SETTINGS[name](name, each) for name, each in settings.items()})
    return admin_rpc("SetState", request, pb.State, _state)


def _command(name: str, request: Message, reply: type[Message]) -> Rpc[None]:
    return admin_rpc(name, request, reply, lambda _: None)


def _update(name: str, request: Message) -> Rpc[str]:
    return admin_rpc(name, request, pb.UpdateWeightsResponse, lambda reply: reply.version)


def _upload(
    message: type[pb.UpdateWeightsRequest | pb.LoadAdapterRequest], data: Iterator[bytes]
) -> Iterator[bytes]:
    for piece in data:
        yield message(data=piece).SerializeToString()
    yield message(is_last=True).SerializeToString()


def _config_json(config: Any) -> str:
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if isinstance(config, Mapping):  # PEFT keeps module names in sets.
        config = {k: sorted(v) if isinstance(v, set) else v for k, v in config.items()}
    return _checks.json_text("config", config)


def _state(reply: pb.State) -> State:
    values = {field.name: getattr(reply, field.name) for field in dataclasses.fields(State)}
    values["settings"] = cast(Settings, {name: getattr(reply.settings, name) for name in _SETTINGS})
    return State(**values)
