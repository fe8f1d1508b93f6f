"""The calls of `sglang.grpc.scheduler.SglangScheduler`."""

import dataclasses
import hashlib
from collections.abc import Sequence

from sglang_scheduler._request import Request
from sglang_scheduler._wire.rpc import Rpc, parse, unary
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.types import Health, ModelInfo

_SERVICE = "/sglang.grpc.scheduler.SglangScheduler/"
GENERATE_PATH = _SERVICE + "Generate"
SEED_EXTENSION = "sampling_seed"


def generate_payload(request: Request, prompt_ids: Sequence[int]) -> bytes:
    return pb.GenerateRequest(
        request_id=request.request_id,
        tokenized=pb.TokenizedInput(input_ids=prompt_ids),
        sampling_params=_sampling_params(request),
        return_logprob=request.logprobs,
        logprob_start_len=0 if request.prompt_logprobs else -1,
        top_logprobs_num=request.top_logprobs,
        token_ids_logprob=request.token_ids_logprob,
        stream=request.stream,
    ).SerializeToString()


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
    custom = dict(request.custom_params or {})
    if request.seed is not None and custom.setdefault(SEED_EXTENSION, request.seed) != request.seed:
        raise ValueError(f"seed contradicts custom_params[{SEED_EXTENSION!r}]")
    for key, value in custom.items():
        try:
            params.custom_params[key] = value
        except (TypeError, ValueError) as error:
            raise TypeError(f"custom_params must hold JSON, got {key!r}: {value!r}") from error
    return params


def abort(request_id: str) -> Rpc[bool]:
    request = pb.AbortRequest(request_id=request_id)
    return unary(_SERVICE + "Abort", request, pb.AbortResponse, lambda reply: reply.success)


def health() -> Rpc[Health]:
    return unary(
        _SERVICE + "HealthCheck",
        pb.HealthCheckRequest(),
        pb.HealthCheckResponse,
        lambda reply: Health(healthy=reply.healthy, message=reply.message),
    )


def model_info() -> Rpc[ModelInfo]:
    request = pb.GetModelInfoRequest()
    return unary(_SERVICE + "GetModelInfo", request, pb.GetModelInfoResponse, _model_info)


def _model_info(reply: pb.GetModelInfoResponse) -> ModelInfo:
    fields = {field.name: getattr(reply, field.name) for field in dataclasses.fields(ModelInfo)}
    fields.update(architectures=list(reply.architectures), eos_token_ids=list(reply.eos_token_ids))
    return ModelInfo(**fields)


def extensions() -> Rpc[frozenset[str]]:
    request = pb.GetServerInfoRequest()
    return unary(_SERVICE + "GetServerInfo", request, pb.GetServerInfoResponse, _extensions)


def _extensions(reply: pb.GetServerInfoResponse) -> frozenset[str]:
    listed = reply.scheduler_info.fields["extensions"].list_value.values
    return frozenset(value.string_value for value in listed)


def tokenizer_archive() -> Rpc[bytes]:
    payload = common_pb2.GetTokenizerRequest().SerializeToString()
    return Rpc(_SERVICE + "GetTokenizer", payload, _archive)


def _archive(replies: list[bytes]) -> bytes:
    pieces = [parse(common_pb2.GetTokenizerChunk, reply) for reply in replies]
    archive = b"".join(piece.data for piece in pieces)
    if pieces and pieces[-1].sha256 not in ("", hashlib.sha256(archive).hexdigest()):
        raise ProtocolError("the archive from GetTokenizer does not match its SHA-256")
    return archive
