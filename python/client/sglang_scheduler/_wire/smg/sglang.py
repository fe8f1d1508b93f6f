"""The calls of `sglang.grpc.scheduler.SglangScheduler`.

The superset's stubs read the replies from 0.5.3rc2 on, and write the requests of later revisions.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, cast

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler import info
from sglang_scheduler._checks import shown
from sglang_scheduler._input.request import GREEDY_BELOW, Request
from sglang_scheduler._wire import sglang_engine, status
from sglang_scheduler._wire.codec import ServerTraits
from sglang_scheduler._wire.images import image_url
from sglang_scheduler._wire.protobuf_codec import proto_flag, succeeded
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler._wire.smg.base import SmgCodec, fields_of
from sglang_scheduler._wire.smg.reader import Reader
from sglang_scheduler._wire.smg.sglang_stream import SglangReader
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.types import Prompt

# The protocol has no field for these options, so they travel under these keys of custom_params.
_CUSTOM = {"seed": "sampling_seed", "priority": "priority", "cache_salt": "cache_salt"}
_EXPERTS_KEY = "routed_experts_start_len"  # Its presence asks for the routed experts.
_CONSTRAINTS = {name: name for name in ("regex", "json_schema", "structural_tag")}
_CONSTRAINTS["ebnf"] = "ebnf_grammar"
_ENDLESS = 2**30  # The server lowers a token limit to what fits.


class SglangCodec(SmgCodec):
    """Speaks SGLang's scheduler service from 0.5.3rc2 on, as its dialect directs."""

    _pb = pb
    _reader: type[Reader] = SglangReader

    def traits(self, server: info.ServerInfo) -> ServerTraits:
        has_tokenizer = not server.server_args.get("skip_tokenizer_init")
        traits = dataclasses.replace(super().traits(server), matches_stops=has_tokenizer)
        if not self.dialect.is_unguarded:
            return traits
        return dataclasses.replace(
            traits,
            takes_tag_formats=server.server_args.get("grammar_backend") in (None, "xgrammar"),
            lacks=sglang_engine.lacking(server.server_args),
            adapter_ids=sglang_engine.adapter_ids(server.server_args),
        )

    def check(self, request: Request) -> None:
        super().check(request)
        media = (request.request_fields or {}).get("mm_inputs")
        if self.dialect.ignores_raw_media and _is_raw(media):
            raise self.lacks("request_fields['mm_inputs'] without pixel_values")
        if self.dialect.is_unguarded:
            sglang_engine.check(self.dialect, request)

    def options_in_doubt(self, request: Request) -> Iterable[str]:
        is_unguarded = self.dialect.is_unguarded
        return sglang_engine.options_that_depend_on_flags(request) if is_unguarded else ()

    def leftovers(self, request: Request) -> Sequence[Rpc[bool]]:
        """SGLang's servers notice a cancellation only while they wait for a lone sample."""
        if not (self.dialect.is_unguarded and request.stream):
            return ()
        return list(map(self.abort, sglang_engine.ids_to_abort(request)))

    def _corrected(self, model: info.ModelInfo) -> info.ModelInfo:
        return sglang_engine.corrected_model(model) if self.dialect.is_unguarded else model

    def extensions_for(self, request: Request) -> dict[str, str]:
        needed = {name: key for name, key in _CUSTOM.items() if request.uses(name)}
        needed |= {"routed_experts": _EXPERTS_KEY} if request.routed_experts else {}
        return needed | ({"images": "image_data"} if request.images else {})

    def _generate_request(self, request: Request, prompt_ids: Sequence[int]) -> Message:
        is_early = self.dialect.has_early_sampling
        stubs: Any = _early_stubs() if is_early else pb
        params = sampling_params(stubs, without_zeros(request) if is_early else request)
        start = max(request.prompt_logprobs_from - 1, 0) if request.prompt_logprobs else -1
        message = stubs.GenerateRequest(
            request_id=request.request_id,
            tokenized=stubs.TokenizedInput(input_ids=prompt_ids),
            sampling_params=params,
            return_logprob=request.logprobs,
            logprob_start_len=start,
            top_logprobs_num=request.top_logprobs,
            token_ids_logprob=request.token_ids_logprob,
            stream=request.stream,
            mm_inputs=_images(request.images) if request.images else None,
            return_hidden_states=request.hidden_states,
            custom_logit_processor=request.logit_processor or "",
            input_embeds=itertools.chain.from_iterable(request.input_embeds or ()),
            lora_id=request.lora_id or "",
        )
        if request.require_reasoning:
            message.require_reasoning = True
        return cast(Message, message)

    def abort(self, request_id: str) -> Rpc[bool]:
        request = pb.AbortRequest(request_id=request_id)
        return self._unary("Abort", request, pb.AbortResponse, lambda reply: reply.success)

    def _health_request(self) -> Any:
        if self.dialect.health_needs_prompt:
            return _early_stubs().HealthCheckRequest(tokenized={"input_ids": [0]})
        return pb.HealthCheckRequest()

    def embed(self, prompt: Prompt, segments: Sequence[int] = ()) -> Rpc[list[float]]:
        assert not isinstance(prompt, str)
        if not any(segments):
            # SGLang hands even an empty list to a BERT model, which dies of it.
            segments = [0] * len(prompt) if self.dialect.is_unguarded else ()
        request = pb.EmbedRequest(
            request_id=os.urandom(16).hex(),
            tokenized=pb.TokenizedInput(input_ids=prompt),
            token_type_ids=segments,
        )
        return self._unary("Embed", request, pb.EmbedResponse, _vector)

    def server_info(self) -> Rpc[info.ServerInfo]:
        request = pb.GetServerInfoRequest()
        return self._unary("GetServerInfo", request, pb.GetServerInfoResponse, _server_info)

    def load_lora(self, lora_id: str, path: str, name: str | None, pinned: bool) -> Rpc[list[str]]:
        pinned = proto_flag("pinned", pinned)
        request = pb.LoadLoRAAdapterRequest(
            lora_id=lora_id, lora_path=path, lora_name=name or lora_id, pinned=pinned
        )
        return self._unary("LoadLoRAAdapter", request, pb.LoadLoRAAdapterResponse, _lora_ids)

    def unload_lora(self, lora_id: str, name: str | None) -> Rpc[list[str]]:
        request = pb.UnloadLoRAAdapterRequest(lora_id=lora_id, lora_name=name or "")
        return self._unary("UnloadLoRAAdapter", request, pb.UnloadLoRAAdapterResponse, _lora_ids)

    def list_loras(self) -> Rpc[list[info.LoraAdapter]]:
        request, reply = pb.ListLoadedLoRAAdaptersRequest(), pb.ListLoadedLoRAAdaptersResponse
        return self._unary("ListLoadedLoRAAdapters", request, reply, _adapters)


def _early_stubs() -> Any:
    from sglang_scheduler.proto.sglang_0_5_3rc2 import sglang_scheduler_pb2

    return sglang_scheduler_pb2


def without_zeros(request: Request) -> Request:
    """sglang 0.5.3 and earlier read temperature 0 as 1, and a token limit of 0 or none as 128."""
    if request.temperature < GREEDY_BELOW:
        request = dataclasses.replace(request, temperature=1, top_k=1)
    limit = _ENDLESS if request.max_new_tokens is None else max(request.max_new_tokens, 1)
    return dataclasses.replace(request, max_new_tokens=limit)


def _is_raw(media: object) -> bool:
    """Return whether the caller's own `mm_inputs` has content that the server must preprocess."""
    if isinstance(media, pb.MultimodalInputs):
        return media.ByteSize() > 0 and not media.HasField("pixel_values")
    return isinstance(media, dict) and any(media.values()) and media.get("pixel_values") is None


def _images(images: Sequence[bytes | str]) -> pb.MultimodalInputs:
    files = [each for each in images if isinstance(each, bytes)]
    if len(files) == len(images):
        return pb.MultimodalInputs(image_data=files)
    # Files and URLs go in one list, so that their order is kept.
    return pb.MultimodalInputs(image_urls=map(image_url, images))


def sampling_params(stubs: Any, request: Request) -> Any:
    params = stubs.SamplingParams(
        **sglang_engine.sampling_fields(request),
        n=request.n,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
    )
    for name, field in _CONSTRAINTS.items():
        if text := getattr(request, name):
            setattr(params, field, text)
    custom = dict(request.custom_params or {})
    for name, key in _CUSTOM.items():
        if (given := getattr(request, name)) is not None and custom.get(key, given) != given:
            raise ValueError(f"{name} contradicts custom_params[{key!r}]")
        if request.uses(name):
            custom.setdefault(key, given)
    start = request.routed_experts_from
    if request.routed_experts and custom.setdefault(_EXPERTS_KEY, start) != start:
        raise ValueError(f"routed_experts_from contradicts custom_params[{_EXPERTS_KEY!r}]")
    for key, value in custom.items():
        try:
            params.custom_params[key] = value
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"custom_params must hold JSON, got {shown({key: value})}") from error
    return params


def _vector(reply: pb.EmbedResponse) -> list[float]:
    if reply.HasField("error"):
        raise status.from_status(StatusCode.INTERNAL, reply.error.message)
    if not (vector := reply.embedding[:] or reply.complete.embedding[:]):
        raise ProtocolError("the reply to Embed holds no vector")
    return vector


def _server_info(reply: pb.GetServerInfoResponse) -> info.ServerInfo:
    structs = {name: _struct(getattr(reply, name)) for name in ("server_args", "scheduler_info")}
    return info.ServerInfo(**fields_of(reply, info.ServerInfo) | structs)


def _struct(struct: Any) -> Any:
    return {key: _value(struct.fields[key]) for key in sorted(struct.fields)}


def _value(value: Any) -> Any:
    """Struct has only doubles, but a port or a count should be an integer."""
    match value.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "struct_value":
            return _struct(value.struct_value)
        case "list_value":
            return list(map(_value, value.list_value.values))
        case "number_value" if value.number_value.is_integer():
            return int(value.number_value)
        case kind:
            return getattr(value, kind)


def _lora_ids(reply: Any) -> list[str]:
    return list(succeeded(reply).loaded_lora_ids)


def _adapters(reply: pb.ListLoadedLoRAAdaptersResponse) -> list[info.LoraAdapter]:
    return [info.LoraAdapter(**fields_of(e, info.LoraAdapter)) for e in reply.loaded_adapters]
