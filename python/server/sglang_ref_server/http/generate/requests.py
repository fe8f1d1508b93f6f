"""The body of /generate as the worker's parameters for each prompt."""

import asyncio
import itertools
from dataclasses import dataclass, replace

from ...front_end import sglang
from ...front_end.session_params import turn_params
from ...worker import checks, limits
from ...worker.errors import CallError, invalid
from ...worker.generation.params import Decode, GenerateParams, Prefill
from ...worker.generation.prompts import need_decoder
from ..errors import Malformed
from ..fields import Fields, typed_list
from ..route import Served
from . import sampling
from .batch import Batch, Depths, refuse_unserved
from .images import images_of
from .logprobs import LogprobFormat

PER_PROMPT: Depths = {
    **dict.fromkeys(("text", "sampling_params", "image_data", "lora_path"), 0),
    **dict.fromkeys(("return_logprob", "logprob_start_len", "top_logprobs_num"), 0),
    **dict.fromkeys(("return_hidden_states", "custom_logit_processor"), 0),
    **dict.fromkeys(("cache_salt", "extra_key", "decode_tp_size", *sglang.BOOTSTRAP), 0),
    "input_ids": 1,
    "token_ids_logprob": 1,
    "input_embeds": 2,
}
_RANKS = ("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank")
_SHARED = (
    *("rid", "stream", "priority", "require_reasoning", "return_prompt_token_ids", *_RANKS),
    *("return_text_in_logprobs", "token_ids_logprob_rows", "return_flat_raw_top_logprobs"),
    *("return_flat_raw_output_top_logprobs", "return_flat_raw_top_logprobs_b64"),
    *("session_params", "return_routed_experts", "routed_experts_start_len"),
)
_REFUSED = (
    *("video_data", "audio_data", "video_config", "images_config", "mm_processor_kwargs"),
    *("max_dynamic_patch", "min_dynamic_patch", "image_max_dynamic_patch", "mm_content_hashes"),
    *("return_sampling_mask", "sampling_logprobs_mode", "return_flat_raw_sampling_mask"),
    *("return_flat_raw_sampling_mask_b64", "return_indexer_topk"),
    *("return_entropy", "return_bytes", "watermark", "max_thinking_tokens", "encoder_handoff"),
    *("positional_embed_overrides", "decision_layout", "bidir_prefix_len", "lora_id"),
    *("multi_item_delimiter_indices", "token_indices_to_pool"),
)
_KNOWN = frozenset((*PER_PROMPT, *_SHARED, *_REFUSED))
_PLACEHOLDER_ID = 1  # SGLang reports this id for each position of `input_embeds`.


class OutsideSchema(CallError):
    """SGLang reads a body laxly and then checks it against a schema, with an error of its own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """What a body asks for."""

    prompts: list[GenerateParams]
    samples: int  # Every prompt has this many.
    is_list: bool
    logprobs: LogprobFormat
    repeats_prompt: bool


async def decode_strictly(body: Fields, batch: Batch, served: Served) -> Generation:
    strict = batch._replace(prompts=[each.strictly() for each in batch.prompts])
    try:
        return await decode(body.strictly(), strict, served)
    except Malformed as error:
        await decode(body, batch, served)  # What even a lax reader refuses stays `Malformed`.
        raise OutsideSchema(error.kind, error.message) from None


async def decode(body: Fields, batch: Batch, served: Served) -> Generation:
    refuse_unserved(body, _REFUSED)
    for name in _RANKS:
        checks.rank(name, body.get(name, int, 0))
    if any(value and name not in _KNOWN for name, value in body.values.items()):
        served.ignored.note("hints and unknown fields in the body of /generate")
    logprobs = LogprobFormat.of(body)
    if logprobs.with_text:
        need_decoder("return_text_in_logprobs", served.worker.deployment)
    prompts = []
    for prompt in batch.prompts:
        prompts.append(_params(body, prompt, served))
        if batch.is_list:
            await asyncio.sleep(0)  # Other calls get a turn between two prompts.
    if len({each.n for each in prompts}) > 1:
        raise invalid("sampling_params.n", "must be the same for all prompts")
    samples = checks.integer("sampling_params.n", prompts[0].n if prompts else 1, 1, limits.SAMPLES)
    count = len(prompts) * samples
    checks.count("sampling_params.n", count, limits.BODY_SAMPLES, "samples for all prompts")
    is_list = batch.is_list or samples > 1
    prompts = [logprobs.applied_to(each, is_list=is_list) for each in prompts]
    return Generation(
        prompts=[within_body(each, count, with_text=logprobs.with_text) for each in prompts],
        samples=samples,
        is_list=is_list,
        logprobs=logprobs,
        repeats_prompt=body.get("return_prompt_token_ids", bool, False),
    )


def within_body(params: GenerateParams, samples: int, *, with_text: bool) -> GenerateParams:
    """Give each of a body's `samples` an equal part of the numbers that a reply may hold."""
    most = min(sglang.logprobs_per_frame(with_text=with_text), limits.BODY_LOGPROBS // samples)
    hidden = limits.BODY_HIDDEN_VALUES // samples
    return replace(params, max_reply_logprobs=most, max_hidden_values=hidden)


def _params(body: Fields, prompt: Fields, served: Served) -> GenerateParams:
    config = served.worker.deployment.config
    field, tokens, embeds = _input(prompt, served)
    logprobs = prompt.get("return_logprob", bool, False)
    top, start = prompt.get("top_logprobs_num", int, 0), prompt.get("logprob_start_len", int, -1)
    salt, key = prompt.get("cache_salt", str, ""), prompt.get("extra_key", str, "")
    params = GenerateParams(
        field_names={**sglang.FIELD_NAMES, "prompt": field},
        semantics=sglang.semantics(config),
        request_id=prompt.need("rid", str),
        prompt=tokens,
        input_embeds=embeds,
        images=images_of(prompt),
        priority=body.get("priority", int, 0),
        stream=body.get("stream", bool, False),
        streams_deltas=config.incremental_streaming_output,
        require_reasoning=body.get("require_reasoning", bool, False),
        logit_processor=prompt.get("custom_logit_processor", str, ""),
        logprobs=logprobs,
        top_logprobs=top if logprobs else 0,
        prompt_top_logprobs=top if logprobs else 0,
        logprob_start=start if logprobs else -1,
        token_ids_logprob=prompt.list_of("token_ids_logprob", int),
        prompt_token_ids_logprob=True,
        hidden_states=prompt.get("return_hidden_states", bool, False),
        routed_experts=body.get("return_routed_experts", bool, False),
        experts_from=body.get("routed_experts_start_len", int, 0),
        adapter=prompt.get("lora_path", str, ""),
        cache_salt=sglang.cache_salt(salt, key),
        transfer=_transfer(prompt, served),
        turn=turn_params(body.values.get("session_params"), has_session_id=body.has("session_id")),
    )
    fields = prompt.inner("sampling_params").strictly()
    try:
        sampling.check_names(fields)
        return sampling.with_sampling(params, fields, served)
    except Malformed as error:
        raise OutsideSchema(error.kind, error.message) from None


def _input(prompt: Fields, served: Served) -> tuple[str, str | list[int], list[float]]:
    """Return the field that holds the prompt, its text or ids, and its embeddings."""
    text = prompt.get("text", str, "")
    if not prompt.has("input_embeds"):
        if prompt.has("input_ids"):
            return "input_ids", prompt.list_of("input_ids", int), []
        return "text", text, []
    if text or prompt.has("input_ids"):
        raise invalid("input_embeds", "cannot be combined with text or input_ids")
    rows = prompt.list_of("input_embeds", list)
    width = served.worker.deployment.capabilities.hidden_size
    if any(len(row) != width for row in rows):
        raise invalid("input_embeds", f"each position must have {width} values")
    values = typed_list("input_embeds", list(itertools.chain.from_iterable(rows)), float)
    return "input_embeds", [_PLACEHOLDER_ID] * len(rows), values


def _transfer(prompt: Fields, served: Served) -> Prefill | Decode | None:
    config = served.worker.deployment.config
    if not config.is_disaggregated and prompt.has("bootstrap_room"):
        served.ignored.note("bootstrap_room")
    return sglang.transfer(
        config,
        prompt.get("bootstrap_host", str, None),
        prompt.get("bootstrap_port", int, None),
        prompt.get("bootstrap_room", int, None),
        prompt.get("decode_tp_size", int, None),
    )
