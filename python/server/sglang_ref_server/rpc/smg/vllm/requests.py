"""A GenerateRequest or an EmbedRequest as the worker's parameters."""

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....front_end.ignored import IgnoredFields
from ....worker.errors import invalid
from ....worker.generation.constraints import any_json_object, one_of_strings
from ....worker.generation.params import (
    Decode,
    EmbedParams,
    GenerateParams,
    Grammar,
    Prefill,
    Semantics,
)
from ...vllm_fields.constraints import text_grammar
from .images import decode_images

_PARAMS = "sampling_params"
_UNSEEDED = -1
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
    message: pb.GenerateRequest,
    transfer: Prefill | Decode | None,
    semantics: Semantics,
    ignored: IgnoredFields,
) -> GenerateParams:
    params, has = message.sampling_params, message.sampling_params.HasField
    ids_field = "tokenized.input_ids" if message.HasField("tokenized") else "input"
    return GenerateParams(
        field_names=FIELD_NAMES | {"prompt": "text" if message.text else ids_field},
        semantics=semantics,
        request_id=message.request_id,
        prompt=message.text or message.tokenized.input_ids,
        truncate_prompt=_truncation(message, ignored),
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
        stop=list(dict.fromkeys(params.stop)),  # Repeats do not count towards the limits.
        stop_sees_special_tokens=not params.skip_special_tokens,
        stop_sees_stop_token=params.include_stop_str_in_output,
        stop_token_ids=list(dict.fromkeys(params.stop_token_ids)),
        ignore_eos=params.ignore_eos,
        logprobs=has("logprobs"),
        top_logprobs=params.logprobs,
        logprob_start=0 if has("prompt_logprobs") else -1,
        prompt_top_logprobs=params.prompt_logprobs,
        images=decode_images(message),
        transfer=transfer,
        data_parallel_rank=message.data_parallel_rank,
    )


def decode_embed(message: pb.EmbedRequest, semantics: Semantics) -> EmbedParams:
    return EmbedParams(
        field_names={"prompt": "tokenized.input_ids"},
        semantics=semantics,
        request_id=message.request_id,
        prompt=message.tokenized.input_ids,
    )


def _truncation(message: pb.GenerateRequest, ignored: IgnoredFields) -> int | None:
    """vLLM truncates while it tokenizes, so a prompt of ids stays whole."""
    if not message.sampling_params.HasField("truncate_prompt_tokens"):
        return None
    if not message.text:
        ignored.note(f"{FIELD_NAMES['truncate_prompt']} for a prompt of token ids")
        return None
    return max(message.sampling_params.truncate_prompt_tokens, -1)


def _grammar(params: pb.SamplingParams) -> Grammar | None:
    if (name := params.WhichOneof("constraint")) is None:
        return None
    field = f"{_PARAMS}.{name}"
    if name == "choice":
        return one_of_strings(field, params.choice.choices)
    if name == "json_object":
        if not params.json_object:
            raise invalid(field, "must be true or unset")
        return any_json_object(field)
    return text_grammar(field, name, getattr(params, name))
