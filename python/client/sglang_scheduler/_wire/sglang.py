"""The calls of `sglang.grpc.scheduler.SglangScheduler`."""

import base64
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from grpc import StatusCode

from sglang_scheduler._request import Request
from sglang_scheduler._wire.rpc import Rpc, parse, unary
from sglang_scheduler.errors import ProtocolError, ServerError
from sglang_scheduler.info import Health, ModelInfo
from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
GENERATE_PATH = SERVICE + "Generate"
# The options that the protocol has no field for, and their keys in custom_params.
_CUSTOM = {"seed": "sampling_seed", "priority": "priority", "cache_salt": "cache_salt"}
_CONSTRAINTS = {name: name for name in ("regex", "json_schema", "structural_tag")}
_CONSTRAINTS["ebnf"] = "ebnf_grammar"
_FURTHER_FIELDS = (
    "mm_inputs",
    "disaggregated_params",
    "data_parallel_rank",
    "log_metrics",
    "timestamp",
)


def extensions_for(request: Request) -> dict[str, str]:
    """What the server must list, by the option that needs it."""
    needed = {name: key for name, key in _CUSTOM.items() if getattr(request, name) is not None}
    return needed | ({"images": "image_data"} if request.images else {})


def generate_payload(request: Request, prompt_ids: Sequence[int]) -> bytes:
    message = pb.GenerateRequest(
        request_id=request.request_id,
        tokenized=pb.TokenizedInput(input_ids=prompt_ids),
        sampling_params=_sampling_params(request),
        return_logprob=request.logprobs,
        logprob_start_len=max(request.prompt_logprobs_from - 1, 0)
        if request.prompt_logprobs
        else -1,
        top_logprobs_num=request.top_logprobs,
        token_ids_logprob=request.token_ids_logprob,
        stream=request.stream,
        mm_inputs=_images(request.images) if request.images else None,
        return_hidden_states=request.hidden_states,
        custom_logit_processor=request.logit_processor or "",
        input_embeds=request.input_embeds,
        lora_id=request.lora_id or "",
        require_reasoning=request.require_reasoning,
    )
    if request.request_fields:
        if unknown := request.request_fields.keys() - set(_FURTHER_FIELDS):
            raise ValueError(
                f"request_fields takes {', '.join(_FURTHER_FIELDS)}, not {min(unknown)}"
            )
        try:
            message.MergeFrom(pb.GenerateRequest(**request.request_fields))
        except (TypeError, ValueError) as error:
            raise TypeError(f"request_fields: {error}") from error
    return message.SerializeToString()


def _images(images: Sequence[bytes | str]) -> pb.MultimodalInputs:
    files = [each for each in images if isinstance(each, bytes)]
    if len(files) == len(images):
        return pb.MultimodalInputs(image_data=files)
    # One list, so that their order holds.
    urls = (
        e if isinstance(e, str) else f"data:;base64,{base64.b64encode(e).decode()}" for e in images
    )
    return pb.MultimodalInputs(image_urls=urls)


def _sampling_params(request: Request) -> pb.SamplingParams:
    params = pb.SamplingParams(
        n=request.n,
        max_new_tokens=request.max_new_tokens,
        min_new_tokens=request.min_new_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias={str(token_id): bias for token_id, bias in (request.logit_bias or {}).items()},
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        skip_special_tokens=request.skip_special_tokens,
        spaces_between_special_tokens=request.spaces_between_special_tokens,
        no_stop_trim=request.no_stop_trim,
        stream_interval=request.stream_interval,
    )
    for name, field in _CONSTRAINTS.items():
        if text := getattr(request, name):
            setattr(params, field, text)
    custom = dict(request.custom_params or {})
    for name, key in _CUSTOM.items():
        if (given := getattr(request, name)) is not None and custom.setdefault(key, given) != given:
            raise ValueError(f"{name} contradicts custom_params[{key!r}]")
    for key, value in custom.items():
        try:
            params.custom_params[key] = value
        except (TypeError, ValueError) as error:
            raise TypeError(f"custom_params must hold JSON, got {key!r}: {value!r}") from error
    return params


def abort(request_id: str) -> Rpc[bool]:
    request = pb.AbortRequest(request_id=request_id)
    return unary(SERVICE + "Abort", request, pb.AbortResponse, lambda reply: reply.success)


def health() -> Rpc[Health]:
    return unary(
        SERVICE + "HealthCheck",
        pb.HealthCheckRequest(),
        pb.HealthCheckResponse,
        lambda reply: Health(healthy=reply.healthy, message=reply.message),
    )


def model_info() -> Rpc[ModelInfo]:
    request = pb.GetModelInfoRequest()
    return unary(SERVICE + "GetModelInfo", request, pb.GetModelInfoResponse, _model_info)


def _model_info(reply: pb.GetModelInfoResponse) -> ModelInfo:
    fields: dict[str, Any] = {
        f.name: getattr(reply, f.name, None) for f in dataclasses.fields(ModelInfo)
    }
    fields.update(architectures=list(reply.architectures), eos_token_ids=list(reply.eos_token_ids))
    try:
        labels = json.loads(reply.id2label_json or "{}").items()
        fields["labels"] = {int(index): str(label) for index, label in labels}
        fields["default_sampling"] = dict(json.loads(reply.default_sampling_params_json or "{}"))
    except (ValueError, TypeError, AttributeError) as error:
        raise ProtocolError(f"GetModelInfo holds invalid JSON: {error}") from error
    return ModelInfo(**fields)


def embed(ids: Sequence[int], segments: Sequence[int] = ()) -> Rpc[list[float]]:
    if not ids:
        raise ValueError("an input must have at least one token")
    request = pb.EmbedRequest(
        request_id=os.urandom(16).hex(),
        tokenized=pb.TokenizedInput(input_ids=ids),
        token_type_ids=segments if any(segments) else (),
    )
    return unary(SERVICE + "Embed", request, pb.EmbedResponse, _vector)


def _vector(reply: pb.EmbedResponse) -> list[float]:
    if reply.HasField("error"):
        raise ServerError(StatusCode.INTERNAL, reply.error.message)
    if not (vector := reply.embedding[:] or reply.complete.embedding[:]):
        raise ProtocolError("the reply to Embed holds no vector")
    return vector


def tokenizer_archive() -> Rpc[bytes]:
    payload = common_pb2.GetTokenizerRequest().SerializeToString()
    return Rpc(SERVICE + "GetTokenizer", payload, _archive)


def _archive(replies: list[bytes]) -> bytes:
    pieces = [parse(common_pb2.GetTokenizerChunk, reply) for reply in replies]
    archive = b"".join(piece.data for piece in pieces)
    if pieces and pieces[-1].sha256 not in ("", hashlib.sha256(archive).hexdigest()):
        raise ProtocolError("the archive from GetTokenizer does not match its SHA-256")
    return archive
