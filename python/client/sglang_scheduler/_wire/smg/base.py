"""The calls that SGLang's service and smg's service for vLLM have in common."""

import abc
import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError, Message

from sglang_scheduler import _checks, info
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.protobuf_codec import ProtobufCodec, profile_fields, succeeded
from sglang_scheduler._wire.rpc import Rpc, StreamRpc, parse
from sglang_scheduler._wire.smg.reader import Reader
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.types import Prompt

_check_wait = _checks.number(-math.inf, math.inf, "a number of seconds")
_SECTIONS = ("memory", "speculative", "lora", "disaggregation", "queues")
_PLACEHOLDERS = (
    "vocab_size",
    "max_context_length",
    "supports_vision",
    "eos_token_ids",
    "bos_token_id",
    "pad_token_id",
)


class SmgCodec(ProtobufCodec):
    """The two services name most of their messages and fields alike, so one body reads both."""

    _pb: Any  # A subclass names the module that has its service's messages.
    _reader: type[Reader]

    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        assert not isinstance(prompt, str)  # No dialect of this family takes text.
        message = self._generate_request(request, prompt)
        if request.request_fields:
            try:
                message.MergeFrom(type(message)(**request.request_fields))
            except (TypeError, ValueError, OverflowError, RecursionError, DecodeError) as error:
                raise TypeError(f"request_fields: {error}") from error
        reader = self._reader(self.dialect, request, prompt, token_text)
        path = self._path("Generate")
        return StreamRpc(
            path, message.SerializeToString(), reader.read, partial(self._with_remark, path)
        )

    @abc.abstractmethod
    def _generate_request(self, request: Request, prompt_ids: Sequence[int]) -> Message: ...

    def health(self) -> Rpc[info.Health]:
        def convert(reply: Any) -> info.Health:
            return info.Health(healthy=reply.healthy, message=reply.message)

        request = self._health_request()
        return self._unary("HealthCheck", request, self._pb.HealthCheckResponse, convert)

    def _health_request(self) -> Any:
        return self._pb.HealthCheckRequest()

    def model_info(self) -> Rpc[info.ModelInfo]:
        request, reply = self._pb.GetModelInfoRequest(), self._pb.GetModelInfoResponse
        return self._unary("GetModelInfo", request, reply, self._model_info)

    def _model_info(self, reply: Any) -> info.ModelInfo:
        fields = fields_of(reply, info.ModelInfo)
        fields = {"weight_version": "", "num_labels": 0, **fields}  # vLLM has neither field.
        fields.update(architectures=reply.architectures[:], eos_token_ids=reply.eos_token_ids[:])
        try:
            labels = json.loads(getattr(reply, "id2label_json", "") or "{}").items()
            fields["labels"] = {int(index): str(label) for index, label in labels}
            defaults = json.loads(reply.default_sampling_params_json or "{}")
            fields["default_sampling"] = dict(defaults)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ProtocolError(f"GetModelInfo holds invalid JSON: {error}") from error
        if self.dialect.has_placeholders:
            fields.update(dict.fromkeys(_PLACEHOLDERS))
        if self.dialect.overstates_longest_prompt and fields["max_req_input_len"] > 0:
            fields["max_req_input_len"] -= 1
        return self._corrected(info.ModelInfo(**fields))

    def _corrected(self, model: info.ModelInfo) -> info.ModelInfo:
        return model

    def loads(self, dp_rank: int | None, include: Sequence[str]) -> Rpc[list[info.Load]]:
        def convert(reply: Any) -> list[info.Load]:
            # vLLM reports every rank, whichever is asked for.
            return [_load(each) for each in reply.loads if dp_rank in (None, each.dp_rank)]

        if not self.dialect.answers_loads:
            raise self.lacks("GetLoads: its servers lack it or never answer it")
        request = self._pb.GetLoadsRequest(
            dp_rank=dp_rank, include=_checks.listed("include", include)
        )
        return self._unary("GetLoads", request, self._pb.GetLoadsResponse, convert)

    def flush_cache(self, wait_s: float, timeout_s: float | None) -> Rpc[bool]:
        request = common.FlushCacheRequest(timeout_s=_check_wait("wait_s", wait_s))
        return self._unary("FlushCache", request, common.FlushCacheResponse, lambda r: r.success)

    def start_profile(self, options: info.ProfileOptions) -> Rpc[str]:
        return self._profile("StartProfile", common.StartProfileRequest(**profile_fields(options)))

    def stop_profile(self) -> Rpc[str]:
        return self._profile("StopProfile", common.StopProfileRequest())

    def _profile(self, method: str, request: Message) -> Rpc[str]:
        return self._unary(method, request, common.ProfileResponse, lambda r: succeeded(r).message)

    def tokenizer_archive(self) -> Rpc[bytes]:
        return self._naming_absence(Rpc(self._path("GetTokenizer"), b"", _archive))

    def kv_events(self, after: int) -> StreamRpc[info.KvBatch]:
        if after and not self.dialect.resumes_kv_events:
            raise self.lacks("after, in SubscribeKvEvents")
        path = self._path("SubscribeKvEvents")
        payload = common.SubscribeKvEventsRequest(start_sequence_number=after).SerializeToString()
        return StreamRpc(path, payload, _kv_batch, partial(self._explain, path))


def fields_of(message: Any, kind: Any) -> dict[str, Any]:
    """Return those of a dataclass's fields that the message has."""
    names = (field.name for field in dataclasses.fields(kind))
    return {name: getattr(message, name) for name in names if hasattr(message, name)}


def _load(load: Any) -> info.Load:
    fields: dict[str, Any] = dict.fromkeys(_SECTIONS) | fields_of(load, info.Load)
    for name in _SECTIONS:
        if (section := fields[name]) is not None:
            values = {key: getattr(section, key) for key in section.DESCRIPTOR.fields_by_name}
            fields[name] = values if load.HasField(name) else None
    if (fields["disaggregation"] or {}).get("mode") == "null":  # A plain worker says this.
        fields["disaggregation"] = None
    return info.Load(**fields)


def _archive(replies: list[bytes]) -> bytes:
    pieces = [parse(common.GetTokenizerChunk, reply) for reply in replies]
    archive = b"".join(piece.data for piece in pieces)
    if pieces and pieces[-1].sha256 not in ("", hashlib.sha256(archive).hexdigest()):
        raise ProtocolError("the archive from GetTokenizer does not match its SHA-256")
    return archive


def _kv_batch(reply: bytes) -> info.KvBatch | None:
    """Return None for a batch that only reports load, and so repeats a sequence number."""
    batch = parse(common.KvEventBatch, reply)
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
