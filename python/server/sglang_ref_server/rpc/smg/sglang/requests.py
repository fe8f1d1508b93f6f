"""GenerateRequest to a checked engine request."""

import dataclasses
import math
from array import array
from collections.abc import Callable, Mapping
from functools import partial

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....checkpoint.metadata import ModelMetadata
from ....engine.conditioning import Conditioning, Insert
from ....engine.request import Logprobs, Request, Sampling, Stopping
from ....worker import checks, limits
from ....worker.deployment import Deployment
from ....worker.errors import Infeasible, invalid, quote
from ....worker.generation.constraints import constraint_step
from ....worker.generation.pending import PendingRequest
from .custom_params import CustomParams
from .dialects import Dialect
from .images import decode_images

_PARAMS = "sampling_params"
_GREEDY_BELOW = 1e-6


def decode_generate(
    message: pb.GenerateRequest,
    deployment: Deployment,
    dialect: Dialect,
    new_seed: Callable[[], int],
) -> PendingRequest:
    params = message.sampling_params
    seed = CustomParams(params.custom_params).integer("sampling_seed", 0, limits.SEED)
    request = _request(message, deployment, new_seed() if seed is None else seed)
    order = PendingRequest(request, log_timings=message.log_metrics, is_seeded=seed is not None)
    kind = params.WhichOneof("constraint")
    grammar: str = getattr(params, kind) if kind else ""
    uses = {f"{_PARAMS}.stop": params.stop, "require_reasoning": message.require_reasoning}
    checks.has_tokenizer(deployment, uses)
    if add_images := decode_images(message.mm_inputs, request, deployment):
        order = order.then(add_images)
    order = order.changed(partial(_for_final_prompt, message, deployment, dialect))
    if kind and grammar:
        order = order.then(constraint_step(f"{_PARAMS}.{kind}", kind, grammar, deployment))
    return order


def _request(message: pb.GenerateRequest, deployment: Deployment, seed: int) -> Request:
    params, metadata = message.sampling_params, deployment.metadata
    checks.generates(deployment, wanted=True)
    request_id = checks.request_id("request_id", message.request_id)
    checks.rank("data_parallel_rank", message.data_parallel_rank)
    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    interval = checks.integer(f"{_PARAMS}.stream_interval", params.stream_interval, 0, 2**31 - 1)
    custom = CustomParams(params.custom_params)
    request = Request(
        request_id=request_id,
        prompt=prompt,
        seed=seed,
        n=checks.integer(f"{_PARAMS}.n", params.n or 1, 1, limits.SAMPLES),
        priority=custom.integer("priority", -(2**31), 2**31 - 1) or 0,
        conditioning=_conditioning(message, custom.cache_salt(), deployment),
        processor=custom.processor(message.custom_logit_processor, deployment),
        reasoning_end=deployment.config.reasoning_end if message.require_reasoning else None,
        hidden_states=message.return_hidden_states,
        sampling=_sampling(params, metadata.vocab_size),
        stopping=_stopping(params, metadata),
        logprobs=_logprobs(message, metadata.vocab_size),
        stream_interval=(interval or 1) if message.stream else None,
    )
    fields = f"{_PARAMS}.logit_bias", f"{_PARAMS}.min_new_tokens"
    checks.some_token_is_left(*fields, request, metadata.vocab_size)
    return request


def _for_final_prompt(
    message: pb.GenerateRequest, deployment: Deployment, dialect: Dialect, request: Request
) -> Request:
    """What depends on the prompt's length, which images change."""
    may_start_at_end = dialect.scores_from_prompt_end or request.stopping.max_new_tokens == 0
    score_from = _score_prompt_from(message, len(request.prompt), may_start_at_end)
    top = request.logprobs.top if request.logprobs else 0
    request = dataclasses.replace(request, score_prompt_from=score_from, prompt_top=top)
    checks.hidden_states_size("return_hidden_states", request, deployment)
    return checks.reply_size("top_logprobs_num, token_ids_logprob", request, deployment.max_length)


def _conditioning(message: pb.GenerateRequest, salt: str, deployment: Deployment) -> Conditioning:
    adapter = deployment.adapters.use(message.lora_id) if message.lora_id else None
    if message.lora_id and adapter is None:
        raise invalid("lora_id", f"no adapter {quote(message.lora_id)} is loaded")
    if not message.input_embeds:
        return Conditioning(adapter=adapter, cache_salt=salt)
    length, width = len(message.tokenized.input_ids), deployment.capabilities.hidden_size
    if (count := len(message.input_embeds)) != length * width:
        raise invalid(
            "input_embeds", f"has {count} values, not {width} for each of {length} tokens"
        )
    values = array("f", message.input_embeds)
    if not math.isfinite(sum(values)):
        raise invalid("input_embeds", "must be finite")
    return Conditioning(adapter=adapter, cache_salt=salt, inserts=(Insert.of(0, length, values),))


def _sampling(params: pb.SamplingParams, vocab_size: int) -> Sampling:
    def number(name: str, low: float, high: float = math.inf) -> float:
        return checks.number(f"{_PARAMS}.{name}", getattr(params, name), low, high)

    temperature, top_k = number("temperature", 0), int(number("top_k", -1))
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < vocab_size else None,
        top_p=number("top_p", 0, 1) or 1.0,
        min_p=number("min_p", 0, 1),
        frequency_penalty=number("frequency_penalty", -2, 2),
        presence_penalty=number("presence_penalty", -2, 2),
        repetition_penalty=number("repetition_penalty", 0, 2) or 1.0,
        logit_bias=_logit_bias(params.logit_bias, vocab_size),
    )


def _logit_bias(entries: Mapping[str, float], vocab_size: int) -> dict[int, float]:
    field = f"{_PARAMS}.logit_bias"
    checks.count(field, len(entries), vocab_size)
    for key in entries:
        # One spelling for each id, so that "7" and "07" cannot disagree.
        if not (key.isdecimal() and len(key) <= 10 and str(int(key)) == key):
            raise invalid(field, f"{quote(key)} is not a token id from 0 to {vocab_size - 1}")
    return checks.logit_bias(field, {int(key): entries[key] for key in entries}, vocab_size)


def _stopping(params: pb.SamplingParams, metadata: ModelMetadata) -> Stopping:
    vocab = metadata.vocab_size
    stop_ids = checks.token_ids(f"{_PARAMS}.stop_token_ids", params.stop_token_ids, vocab, vocab)
    ending = frozenset((*stop_ids, *metadata.eos_token_ids))
    most = params.max_new_tokens if params.HasField("max_new_tokens") else None
    field, least = f"{_PARAMS}.min_new_tokens", params.min_new_tokens
    if most is not None and least > most:
        raise invalid(field, f"must not exceed max_new_tokens, which is {most}, got {least}")
    return Stopping(
        max_new_tokens=most,
        token_ids=frozenset() if params.ignore_eos else ending,
        strings=checks.stop_strings(f"{_PARAMS}.stop", params.stop, limits.STOP_STRINGS),
        min_new_tokens=least,
        banned_before_min=ending,
    )


def _logprobs(message: pb.GenerateRequest, vocab_size: int) -> Logprobs | None:
    if not message.return_logprob:
        return None
    most = min(vocab_size, limits.TOP_LOGPROBS)
    return Logprobs(
        top=checks.integer("top_logprobs_num", message.top_logprobs_num, 0, most),
        token_ids=checks.token_ids(
            "token_ids_logprob", message.token_ids_logprob, vocab_size, limits.REQUESTED_LOGPROBS
        ),
    )


def _score_prompt_from(
    message: pb.GenerateRequest, length: int, may_start_at_end: bool
) -> int | None:
    if not message.return_logprob:
        return None
    start, last = message.logprob_start_len, length if may_start_at_end else length - 1
    if not -1 <= start <= last:
        raise invalid("logprob_start_len", f"must be from -1 to {last}, got {start}", Infeasible)
    # The entry at the start itself is sent without a value.
    return start + 1 if 0 <= start < length else None
