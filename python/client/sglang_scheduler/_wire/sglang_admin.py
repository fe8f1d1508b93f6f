"""The calls that report on a server or manage it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler import info
from sglang_scheduler._wire.rpc import Rpc, parse, unary
from sglang_scheduler._wire.sglang import SERVICE
from sglang_scheduler.errors import ServerError
from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

KV_EVENTS_PATH = SERVICE + "SubscribeKvEvents"
_SECTIONS = ("memory", "speculative", "lora", "disaggregation", "queues")


def server_info() -> Rpc[info.ServerInfo]:
    def convert(reply: pb.GetServerInfoResponse) -> info.ServerInfo:
        fields = _fields(reply, info.ServerInfo)
        return info.ServerInfo(**fields | {name: _struct(fields[name]) for name in structs})

    structs, request = ("server_args", "scheduler_info"), pb.GetServerInfoRequest()
    return unary(SERVICE + "GetServerInfo", request, pb.GetServerInfoResponse, convert)


def _struct(value: Any) -> Any:
    """Struct has only doubles, but a port or a count should be an integer."""
    if hasattr(value, "keys"):
        return {key: _struct(value[key]) for key in sorted(value.keys())}
    if isinstance(value, Message):
        return [_struct(each) for each in value.items()]  # type: ignore[attr-defined]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _fields(message: Message, kind: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in dataclasses.fields(kind)}


def loads(dp_rank: int | None, include: Sequence[str]) -> Rpc[list[info.Load]]:
    def convert(load: Any) -> info.Load:
        fields = _fields(load, info.Load)
        for name in _SECTIONS:
            section = fields[name]
            values = {key: getattr(section, key) for key in section.DESCRIPTOR.fields_by_name}
            fields[name] = values if load.HasField(name) else None
        return info.Load(**fields)

    request = pb.GetLoadsRequest(dp_rank=dp_rank, include=include)
    reply_type = pb.GetLoadsResponse
    return unary(SERVICE + "GetLoads", request, reply_type, lambda r: list(map(convert, r.loads)))


def flush_cache(wait_s: float) -> Rpc[bool]:
    request = common.FlushCacheRequest(timeout_s=wait_s)
    return unary(SERVICE + "FlushCache", request, common.FlushCacheResponse, lambda r: r.success)


def _succeeded(reply: Any) -> Any:
    if not reply.success:
        raise ServerError(StatusCode.FAILED_PRECONDITION, reply.message)
    return reply


def _profile(method: str, request: Message) -> Rpc[str]:
    return unary(SERVICE + method, request, common.ProfileResponse, lambda r: _succeeded(r).message)


def start_profile(options: info.ProfileOptions) -> Rpc[str]:
    return _profile("StartProfile", common.StartProfileRequest(**options))


def stop_profile() -> Rpc[str]:
    return _profile("StopProfile", common.StopProfileRequest())


def _lora_ids(reply: Any) -> list[str]:
    return list(_succeeded(reply).loaded_lora_ids)


def load_lora(lora_id: str, path: str, name: str | None, pinned: bool) -> Rpc[list[str]]:
    request = pb.LoadLoRAAdapterRequest(
        lora_id=lora_id, lora_path=path, lora_name=name or lora_id, pinned=pinned
    )
    return unary(SERVICE + "LoadLoRAAdapter", request, pb.LoadLoRAAdapterResponse, _lora_ids)


def unload_lora(lora_id: str, name: str | None) -> Rpc[list[str]]:
    request = pb.UnloadLoRAAdapterRequest(lora_id=lora_id, lora_name=name or "")
    return unary(SERVICE + "UnloadLoRAAdapter", request, pb.UnloadLoRAAdapterResponse, _lora_ids)


def list_loras() -> Rpc[list[info.LoraAdapter]]:
    def convert(reply: pb.ListLoadedLoRAAdaptersResponse) -> list[info.LoraAdapter]:
        return [info.LoraAdapter(**_fields(e, info.LoraAdapter)) for e in reply.loaded_adapters]

    request, reply_type = pb.ListLoadedLoRAAdaptersRequest(), pb.ListLoadedLoRAAdaptersResponse
    return unary(SERVICE + "ListLoadedLoRAAdapters", request, reply_type, convert)


def kv_events_payload(after: int) -> bytes:
    return common.SubscribeKvEventsRequest(start_sequence_number=after).SerializeToString()


def kv_batch(data: bytes) -> info.KvBatch | None:
    """None for a batch that only reports load, and so repeats a number."""
    batch = parse(common.KvEventBatch, data)
    events: list[info.BlockStored | info.BlockRemoved | info.CacheCleared] = []
    for event in batch.events:
        stored = event.stored
        parent = stored.parent_block_hash if stored.HasField("parent_block_hash") else None
        labels = stored.lora_name or None, stored.cache_salt or None
        for block in stored.blocks:
            events.append(info.BlockStored(block.block_hash, parent, block.token_ids[:], *labels))
            parent = block.block_hash
        events += map(info.BlockRemoved, event.removed.block_hashes)
        events += [info.CacheCleared()] * event.HasField("cleared")
    if batch.load.load_only:
        return None
    return info.KvBatch(batch.sequence_number, batch.timestamp, events, batch.HasField("snapshot"))
