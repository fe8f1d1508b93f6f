"""A GenerateRequest as the worker's parameters."""

import re
import uuid
from collections.abc import Mapping
from typing import Any

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...worker import checks, limits
from ...worker.deployment import Deployment
from ...worker.errors import CallError, EngineDeath, ErrorKind, invalid, quote
from ...worker.generation.constraints import any_json_object, one_of_strings
from ...worker.generation.params import Decode, GenerateParams, Grammar, Prefill
from ...worker.generation.transcript import TextFormat
from ..vllm_fields.constraints import text_grammar
from .dialects import Dialect
from .media import decode_media
from .unserved import is_reasoning

_UNSEEDED = -1
_HIGHEST_PRIORITY = 2**31 - 1
_RANK_HEADER = "x-data-parallel-rank"
_SALT = re.compile(r"[^@/\\\0]{0,128}")
_GROUPS = {
    "sampling": ("top_k", "top_p", "min_p"),
    "decoding": (
        *("presence_penalty", "frequency_penalty", "repetition_penalty"),
        *("logit_bias", "allowed_token_ids"),
    ),
    "stopping": ("max_new_tokens", "min_new_tokens", "stop_token_ids"),
    "response": ("output_text",),
}
_FIELD_NAMES = {name: f"{group}.{name}" for group, names in _GROUPS.items() for name in names} | {
    "truncate_prompt": "truncate_prompt_tokens",
    "banned_sequences": "decoding.bad_words_token_ids",
    "stop": "stopping.stop_strings",
    "logprobs": "response.output_logprobs, response.prompt_logprobs",
    "top_logprobs": "response.output_candidates",
    "token_ids_logprob": "response.output_candidates.token_ids",
    "prompt_top_logprobs": "response.prompt_candidates",
    "require_reasoning": "engine_reasoning_gate.reasoning_ended",
    "adapter": "lora_name",
    "data_parallel_rank": _RANK_HEADER,
}


def decode(
    message: pb.GenerateRequest,
    headers: Mapping[str, str],
    transfer: Prefill | Decode | None,
    dialect: Dialect,
    deployment: Deployment,
    stream: bool,
) -> GenerateParams:
    _check(message, deployment)
    sampling, decoding, stopping = message.sampling, message.decoding, message.stopping
    wanted, defaults = message.response, deployment.metadata.default_sampling
    source, vocab_size = message.WhichOneof("prompt"), deployment.metadata.vocab_size

    def given(owner: Any, name: str, neutral: float) -> float:
        """A value that the request leaves unset comes from the model's generation config."""
        return float(getattr(owner, name) if owner.HasField(name) else defaults.get(name, neutral))

    skips_special = wanted.skip_special_tokens or not wanted.HasField("skip_special_tokens")
    text_format = TextFormat(
        skip_special_tokens=skips_special,
        keeps_stop=stopping.include_stop_strings,
        holds_by_length=dialect.holds_by_length,
    )
    return GenerateParams(
        field_names=_FIELD_NAMES | {"prompt": source or "prompt"},
        semantics=dialect.semantics,
        request_id=message.request_id or str(uuid.uuid4()),
        prompt=message.text if source == "text" else message.token_ids.ids,
        truncate_prompt=message.truncate_prompt_tokens or None,
        seed=sampling.seed if sampling.HasField("seed") and sampling.seed != _UNSEEDED else None,
        priority=min(-message.priority, _HIGHEST_PRIORITY),  # In vLLM, the lowest goes first.
        stream=stream,
        stream_interval=message.stream_interval,
        reports_arrival=stream and not wanted.prompt_logprobs,
        output_text=text_format if _wants_text(wanted) else None,
        temperature=given(message, "temperature", 1),
        top_k=int(given(sampling, "top_k", 0)),
        top_p=given(sampling, "top_p", 1),
        min_p=given(sampling, "min_p", 0),
        frequency_penalty=decoding.frequency_penalty,
        presence_penalty=decoding.presence_penalty,
        repetition_penalty=decoding.repetition_penalty or defaults.get("repetition_penalty", 1),
        logit_bias=decoding.logit_bias,
        allowed_token_ids=decoding.allowed_token_ids,
        banned_sequences=_banned_sequences(decoding),
        grammar=_grammar(message, dialect),
        require_reasoning=dialect.reasons and is_reasoning(message),
        max_new_tokens=stopping.max_new_tokens or None,
        min_new_tokens=stopping.min_new_tokens,
        stop=stopping.stop_strings,
        stop_sees_special_tokens=not skips_special,
        stop_sees_stop_token=stopping.include_stop_strings,
        stop_token_ids=stopping.stop_token_ids,
        ignore_eos=stopping.ignore_eos,
        logprobs=wanted.output_logprobs,
        top_logprobs=_top(wanted.output_candidates, vocab_size),
        token_ids_logprob=wanted.output_candidates.token_ids.ids,
        logprob_start=0 if wanted.prompt_logprobs else -1,
        prompt_top_logprobs=_top(wanted.prompt_candidates, vocab_size) * wanted.prompt_logprobs,
        ranks=True,
        max_reply_logprobs=limits.LOGPROBS_PER_FRAME,
        streams_deltas=True,
        images=decode_media(message),
        adapter=message.lora_name,
        cache_salt=message.kv.cache_salt,
        reads_cache=not message.kv.bypass_prefix_cache,
        transfer=transfer,
        data_parallel_rank=_rank(headers),
    )


def transfer_params(message: pb.GenerateRequest) -> tuple[str, dict[str, Any]]:
    """A Struct has only floats, so the whole ones among them count as integers."""
    field, members = "kv.kv_transfer_params", message.kv.kv_transfer_params.fields
    checks.count(
        field, message.kv.kv_transfer_params.ByteSize(), limits.CUSTOM_PARAMS_BYTES, "bytes"
    )
    params: dict[str, Any] = {}
    for key, member in members.items():
        kind = member.WhichOneof("kind")
        value = None if kind is None or kind == "null_value" else getattr(member, kind)
        params[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    return field, params


def _check(message: pb.GenerateRequest, deployment: Deployment) -> None:
    """Refuse what only this protocol can say, or what only it forbids."""
    sampling, wanted, served = message.sampling, message.response, deployment.served_model_name
    if message.model not in ("", served):
        problem = f"model: this server has {quote(served)}, not {quote(message.model)}"
        raise CallError(ErrorKind.NOT_FOUND, problem)
    if sampling.num_sequences > 1:
        raise invalid("sampling.num_sequences", "must be 1; make one call for each sample")
    if sampling.HasField("top_p") and not sampling.top_p:
        raise invalid("sampling.top_p", "must be above 0")
    if message.HasField("stream_interval") and not message.stream_interval:
        raise invalid("stream_interval", "must be at least 1")
    if message.stopping.stop_strings and not _wants_text(wanted):
        raise invalid("stopping.stop_strings", "needs response.output_text")
    if wanted.prompt_logprobs and wanted.prompt_candidates.HasField("token_ids"):
        raise invalid("response.prompt_candidates.token_ids", "only the output can name candidates")
    if not _SALT.fullmatch(message.kv.cache_salt):
        raise invalid("kv.cache_salt", "must have at most 128 characters, and no @, /, \\ or NUL")


def _wants_text(wanted: pb.ResponseOptions) -> bool:
    return wanted.output_text or not wanted.HasField("output_text")


def _top(candidates: pb.CandidateTokens, vocab_size: int) -> int:
    return vocab_size if candidates.all else candidates.top_n


def _rank(headers: Mapping[str, str]) -> int:
    if not re.fullmatch("[0-9]{1,10}", rank := headers.get(_RANK_HEADER, "0")):
        raise invalid(_RANK_HEADER, f"must be a whole number, got {quote(rank)}")
    return int(rank)


def _banned_sequences(decoding: pb.DecodingParameters) -> list[Any]:
    """Millions of them would hold up the event loop before the worker could count them."""
    sequences = decoding.bad_words_token_ids
    checks.count(_FIELD_NAMES["banned_sequences"], len(sequences), limits.BANNED_TOKENS)
    return [each.ids for each in sequences]


def _grammar(message: pb.GenerateRequest, dialect: Dialect) -> Grammar | None:
    decoding = message.decoding
    inline = decoding.WhichOneof("legacy_structured_output")
    nested = decoding.structured_output.WhichOneof("kind")
    if inline and nested:
        raise invalid("decoding.structured_output", f"cannot be combined with decoding.{inline}")
    if (name := inline or nested) is None:
        return None
    field = f"decoding.{name}" if inline else f"decoding.structured_output.{name}"
    value = getattr(decoding if inline else decoding.structured_output, name)
    if name == "choice":
        return one_of_strings(field, value.choices)
    if name == "json_object":
        return any_json_object(field) if value else None
    if name == "json" and value.strip() == "true" and not dialect.survives_true_schema:
        raise EngineDeath(message.request_id, f"{field} is the schema `true`")
    return text_grammar(field, name, value)
