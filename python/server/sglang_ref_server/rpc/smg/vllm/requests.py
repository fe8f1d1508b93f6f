"""A GenerateRequest or an EmbedRequest as the worker's parameters."""

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....grammar import Kind
from ....worker.generation.constraints import any_json_object, one_of_strings
from ....worker.generation.params import (
    VLLM,
    Decode,
    EmbedParams,
    GenerateParams,
    Grammar,
    Prefill,
)
from .images import decode_images

_PARAMS = "sampling_params"
_UNSEEDED = -1
_KINDS: dict[str, Kind] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "grammar": "ebnf_grammar",
    "structural_tag": "structural_tag",
}
_IN_PARAMS = (
    *("n", "temperature", "top_k", "top_p", "min_p", "logit_bias", "stop", "stop_token_ids"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
FIELD_NAMES = {name: f"{_PARAMS}.{name}" for name in _IN_PARAMS} | {
    "max_new_tokens": f"{_PARAMS}.max_tokens",
    "min_new_tokens": f"{_PARAMS}.min_tokens",
    "truncate_prompt": f"{_PARAMS}.truncate_prompt_tokens",
    "logprobs": f"{_PARAMS}.logprobs, {_PARAMS}.prompt_logprobs",
    "top_logprobs": f"{_PARAMS}.logprobs",
    "prompt_top_logprobs": f"{_PARAMS}.prompt_logprobs",
}


def decode_generate(
    message: pb.GenerateRequest, transfer: Prefill | Decode | None
) -> GenerateParams:
    params, has = message.sampling_params, message.sampling_params.HasField
    ids_field = "tokenized.input_ids" if message.HasField("tokenized") else "input"
    return GenerateParams(
        field_names=FIELD_NAMES | {"prompt": "text" if message.text else ids_field},
        semantics=VLLM,
        request_id=message.request_id,
        prompt=message.text or message.tokenized.input_ids,
        truncate_prompt=params.truncate_prompt_tokens if has("truncate_prompt_tokens") else None,
        n=params.n or 1,
        seed=params.seed if has("seed") and params.seed != _UNSEEDED else None,
        stream=message.stream,
        temperature=params.temperature if has("temperature") else 1.0,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias=params.logit_bias,
        grammar=_grammar(params),
        max_new_tokens=params.max_tokens if has("max_tokens") else None,
        min_new_tokens=params.min_tokens,
        stop=params.stop,
        stop_sees_special_tokens=not params.skip_special_tokens,
        stop_token_ids=params.stop_token_ids,
        ignore_eos=params.ignore_eos,
        logprobs=has("logprobs"),
        top_logprobs=params.logprobs,
        logprob_start=0 if has("prompt_logprobs") else -1,
        prompt_top_logprobs=params.prompt_logprobs,
        images=decode_images(message),
        transfer=transfer,
        data_parallel_rank=message.data_parallel_rank,
    )


def decode_embed(message: pb.EmbedRequest) -> EmbedParams:
    return EmbedParams(
        field_names={"prompt": "tokenized.input_ids"},
        request_id=message.request_id,
        prompt=message.tokenized.input_ids,
    )


def _grammar(params: pb.SamplingParams) -> Grammar | None:
    name = params.WhichOneof("constraint")
    field = f"{_PARAMS}.{name}"
    if name == "choice":
        return one_of_strings(field, params.choice.choices)
    if name is None or not getattr(params, name):
        return None
    if name == "json_object":
        return any_json_object(field)
    return Grammar(field, _KINDS[name], getattr(params, name))
