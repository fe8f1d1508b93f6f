"""One prompt of a GenerateRequest as the worker's parameters."""

import json
from typing import Any

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end import sglang
from ...worker import checks, limits
from ...worker.errors import invalid, quote
from ...worker.generation.constraints import one_of_strings
from ...worker.generation.params import Decode, GenerateParams, Grammar, ImageInput, Prefill
from ...worker.generation.prompts import need_decoder
from ...worker.generation.transcript import TextFormat
from ...worker.worker import Worker
from .batch import Malformed, image_items, prompt_of, value_of
from .dialects import Dialect
from .sessions import turn_of
from .unserved import Hints, refuse

_PARAMS = "sampling_params."
_FIELD_NAMES = {**sglang.FIELD_NAMES, **{name: _PARAMS + name for name in sglang.SAMPLING_FIELDS}}
_REFUSED = (
    *("return_hidden_states", "return_sampling_mask", "routed_experts_start_len"),
    *("video_data", "audio_data", "images_config", "encoder_handoff"),
    "max_thinking_tokens",
)
_HINTS = (
    *("routing_key", "custom_labels", "session_id", "kv_hints"),
    *("mm_hashes", "modalities", "bootstrap_pair_key"),
)


class RequestDecoder:
    """Takes messages whose shape `batch.request_ids` has checked. It belongs to the event loop."""

    def __init__(self, worker: Worker, dialect: Dialect, hints: Hints) -> None:
        self._deployment, self._adapters = worker.deployment, worker.adapters
        self._semantics, self._hints = dialect.semantics, hints

    def decode(self, message: pb.GenerateRequest, index: int, request_id: str) -> GenerateParams:
        params: pb.SamplingParams = value_of(message.sampling_params, index, pb.SamplingParams())
        refuse(params, "stop_regex", "watermark", within=_PARAMS)
        self._hints.check(params, "spaces_between_special_tokens", within=_PARAMS)
        _check_ranges(params)
        prompt, logprobs = prompt_of(index, message), value_of(message.return_logprob, index, False)
        top = value_of(message.top_logprobs_num, index, 0) if logprobs else 0
        processor = _optional(message.custom_logit_processor, index) or ""
        unlimited = None if params.use_remaining_context else sglang.DEFAULT_NEW_TOKENS
        return GenerateParams(
            field_names=_FIELD_NAMES | {"prompt": "input_ids" if prompt.ids else "text"},
            semantics=self._semantics,
            request_id=request_id,
            prompt=prompt.ids or prompt.text,
            output_text=self._text_format(message, params),
            seed=_stated(params, "sampling_seed", None),
            priority=message.priority,
            stream=message.stream,
            stream_interval=params.stream_interval,
            temperature=_stated(params, "temperature", 1.0),
            top_k=max(params.top_k, -1),
            top_p=params.top_p,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias,
            grammar=_grammar(params),
            require_reasoning=message.require_reasoning,
            logit_processor=processor,
            processor_arguments=self._arguments(params.custom_params, processor),
            max_new_tokens=_stated(params, "max_new_tokens", unlimited),
            limit_must_fit=params.HasField("max_new_tokens"),
            min_new_tokens=params.min_new_tokens,
            stop=[params.stop.one] if params.stop.HasField("one") else params.stop.many.items,
            stop_token_ids=params.stop_token_ids.items,
            ignore_eos=params.ignore_eos,
            logprobs=logprobs,
            top_logprobs=top,
            token_ids_logprob=value_of(message.token_ids_logprob, index, pb.TokenIds()).ids,
            logprob_start=value_of(message.logprob_start_len, index, -1) if logprobs else -1,
            prompt_top_logprobs=top,
            prompt_token_ids_logprob=True,
            max_reply_logprobs=sglang.logprobs_per_frame(with_text=message.return_text_in_logprobs),
            streams_deltas=self._deployment.config.incremental_streaming_output,
            adapter=self._adapter(message, index),
            cache_salt=_cache_salt(message, index),
            images=_images(message, index),
            transfer=self._transfer(message, index),
            turn=turn_of(message, prompt),
        )

    def check_unserved(self, message: pb.GenerateRequest) -> None:
        """Check the fields that no prompt has a use for, once for the whole batch."""
        refuse(message, *_REFUSED)
        self._hints.check(message, *_HINTS)
        if not self._deployment.config.is_disaggregated:
            self._hints.check(message, *sglang.BOOTSTRAP)
        for name in ("routed_dp_rank", "disagg_prefill_dp_rank"):
            if rank := getattr(message, name):
                raise invalid(name, f"the only rank is 0, got {rank}", Malformed)

    def _text_format(
        self, message: pb.GenerateRequest, params: pb.SamplingParams
    ) -> TextFormat | None:
        if message.return_text_in_logprobs:
            need_decoder("return_text_in_logprobs", self._deployment)
        if self._deployment.config.skip_tokenizer_init:
            return None
        skips = _stated(params, "skip_special_tokens", True)
        return TextFormat(skip_special_tokens=skips, keeps_stop=params.no_stop_trim)

    def _adapter(self, message: pb.GenerateRequest, index: int) -> str:
        name: str = _optional(message.lora_path, index) or ""
        if name and self._adapters.find(name) is None:
            raise invalid("lora_path", f"no adapter {quote(name)} is loaded", Malformed)
        return name

    def _arguments(self, text: str, processor: str) -> dict[str, Any]:
        field = _PARAMS + "custom_params"
        checks.count(field, len(text.encode()), limits.CUSTOM_PARAMS_BYTES, "bytes")
        try:
            arguments = json.loads(text or "null")
        except (ValueError, RecursionError):
            raise invalid(field, "is not valid JSON, or nests too deeply", Malformed) from None
        if not isinstance(arguments, dict | None):
            raise invalid(field, "must be a JSON object")
        if arguments and not processor:
            self._hints.note(field)
        return arguments or {}

    def _transfer(self, message: pb.GenerateRequest, index: int) -> Prefill | Decode | None:
        names = (*sglang.BOOTSTRAP, "decode_tp_size")
        values = (_optional(getattr(message, name), index) for name in names)
        return sglang.transfer(self._deployment.config, *values)


def _stated(params: pb.SamplingParams, name: Any, default: Any) -> Any:
    return getattr(params, name) if params.HasField(name) else default


def _optional(wrapper: pb.OptionalStringOrList | pb.OptionalInt64OrList, index: int) -> Any:
    slot = value_of(wrapper, index)
    return slot.value if slot is not None and slot.HasField("value") else None


def _check_ranges(params: pb.SamplingParams) -> None:
    """The worker would take these zeros as unset, which this protocol can tell apart."""
    for name in ("top_k", "top_p", "repetition_penalty"):
        if _stated(params, name, 1) == 0:
            raise invalid(_PARAMS + name, "must not be 0; leave it out for no effect")
    for name in ("n", "beam_width"):
        if (count := _stated(params, name, 1)) != 1:
            raise invalid(_PARAMS + name, f"must be 1, got {count}; send several prompts")


def _grammar(params: pb.SamplingParams) -> Grammar | None:
    names = [name for name in (*sglang.CONSTRAINTS, "choice") if getattr(params, name)]
    if not names:
        return None
    field, problem = ", ".join(_PARAMS + name for name in names), "only one of them may be set"
    if len(names) > 1:
        raise invalid(field, problem, Malformed) if params.choice else invalid(field, problem)
    if params.choice:
        return one_of_strings(field, params.choice)
    return Grammar(field, sglang.CONSTRAINTS[names[0]], getattr(params, names[0]))


def _cache_salt(message: pb.GenerateRequest, index: int) -> str:
    salt, key = value_of(message.cache_salt, index, ""), value_of(message.extra_key, index, "")
    return sglang.cache_salt(salt, key)


def _images(message: pb.GenerateRequest, index: int) -> ImageInput | None:
    items = image_items(message, index)
    options = [field.name for field in pb.MediaRef.DESCRIPTOR.fields if field.name != "url"]
    for item in items:
        refuse(item.ref, *options, within="image_data.ref.")
    urls = [item.source or item.ref.url for item in items]
    return ImageInput(field="image_data", urls=urls) if urls else None
