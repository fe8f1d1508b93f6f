"""GenerateRequest to a checked engine request."""

import dataclasses
import math
from array import array
from collections.abc import Callable, Mapping
from functools import partial

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...card import ModelCard
from ...deployment import Deployment
from ...engine.conditioning import Conditioning, Insert
from ...engine.request import Constraint, Logprobs, Request, Sampling, Stopping
from ...grammar import GrammarError, Kind
from .. import checks, limits, slow_work
from ..errors import invalid, quote
from ..worker import Order
from .custom_params import CustomParams
from .images import decode_images

_PARAMS = "sampling_params"
_GREEDY_BELOW = 1e-6


def decode_generate(
    message: pb.GenerateRequest, deployment: Deployment, new_seed: Callable[[], int]
) -> Order:
    request = _request(message, deployment, new_seed)
    add_images = decode_images(message.mm_inputs, request, deployment)
    if add_images is None:
        request = _for_final_prompt(request, message, deployment)
    kind = message.sampling_params.WhichOneof("constraint")
    grammar: str = getattr(message.sampling_params, kind) if kind else ""
    checks.count(f"{_PARAMS}.{kind}", len(grammar), limits.GRAMMAR_CHARS, "characters")

    if deployment.config.skip_tokenizer_init:
        stops, reasons = request.stopping.strings, message.require_reasoning
        uses = {
            f"{_PARAMS}.stop": stops,
            f"{_PARAMS}.{kind}": grammar,
            "require_reasoning": reasons,
        }
        if field := next(filter(uses.get, uses), None):
            raise invalid(field, "needs a tokenizer, but the server has --skip-tokenizer-init")

    async def complete() -> Request:
        constraint = await _compile(kind, grammar, deployment) if kind and grammar else None
        final = (
            _for_final_prompt(await add_images(), message, deployment) if add_images else request
        )
        return dataclasses.replace(final, constraint=constraint)

    return Order(request, complete if add_images or grammar else None, message.log_metrics)


def _request(
    message: pb.GenerateRequest, deployment: Deployment, new_seed: Callable[[], int]
) -> Request:
    params, card = message.sampling_params, deployment.card
    if not deployment.features.generates:
        raise invalid("Generate", "the loaded model only pools or classifies; call Embed")
    request_id = checks.request_id("request_id", message.request_id)
    if message.HasField("disaggregated_params"):
        raise invalid("disaggregated_params", "not supported by this server")
    checks.rank("data_parallel_rank", message.data_parallel_rank)
    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    interval = checks.integer(f"{_PARAMS}.stream_interval", params.stream_interval, 0, 2**31 - 1)
    custom = CustomParams(params.custom_params)
    seed = custom.integer("sampling_seed", 0, limits.SEED)
    request = Request(
        request_id=request_id,
        prompt=prompt,
        seed=new_seed() if seed is None else seed,
        n=checks.integer(f"{_PARAMS}.n", params.n or 1, 1, limits.SAMPLES),
        priority=custom.integer("priority", -(2**31), 2**31 - 1) or 0,
        conditioning=_conditioning(message, custom.cache_salt(), deployment),
        processor=custom.processor(message.custom_logit_processor, deployment),
        reasoning_end=deployment.config.reasoning_end if message.require_reasoning else None,
        hidden_states=message.return_hidden_states,
        sampling=_sampling(params, card.vocab_size),
        stopping=_stopping(params, card),
        logprobs=_logprobs(message, card.vocab_size),
        stream_interval=(interval or 1) if message.stream else None,
    )
    _check_some_token_is_left(request, card.vocab_size)
    return request


def _for_final_prompt(
    request: Request, message: pb.GenerateRequest, deployment: Deployment
) -> Request:
    """What depends on the prompt's length, which images change."""
    score_from = _score_prompt_from(message, len(request.prompt))
    request = dataclasses.replace(request, score_prompt_from=score_from)
    checks.hidden_states_size("return_hidden_states", request, deployment)
    return checks.reply_size("top_logprobs_num, token_ids_logprob", request, deployment.max_length)


async def _compile(kind: Kind, text: str, deployment: Deployment) -> Constraint:
    assert deployment.grammars is not None
    try:
        work = partial(deployment.grammars.compile, kind, text)
        return await slow_work.run(slow_work.GRAMMARS, work)
    except GrammarError as error:
        raise invalid(f"{_PARAMS}.{kind}", str(error)) from None


def _conditioning(message: pb.GenerateRequest, salt: str, deployment: Deployment) -> Conditioning:
    adapter = deployment.adapters.use(message.lora_id) if message.lora_id else None
    if message.lora_id and adapter is None:
        raise invalid("lora_id", f"no adapter {quote(message.lora_id)} is loaded")
    if not message.input_embeds:
        return Conditioning(adapter=adapter, cache_salt=salt)
    length, width = len(message.tokenized.input_ids), deployment.features.hidden_size
    if (count := len(message.input_embeds)) != length * width:
        raise invalid(
            "input_embeds", f"has {count} values, not {width} for each of {length} tokens"
        )
    values = array("f", message.input_embeds)
    if not math.isfinite(sum(values)):
        raise invalid("input_embeds", "must be finite")
    return Conditioning(adapter=adapter, cache_salt=salt, inserts=(Insert.of(0, length, values),))


def _check_some_token_is_left(request: Request, vocab_size: int) -> None:
    banned = {id_ for id_, bias in request.sampling.logit_bias.items() if bias == -math.inf}
    if len(banned) == vocab_size:
        raise invalid(f"{_PARAMS}.logit_bias", "bans every token")
    stopping = request.stopping
    if stopping.min_new_tokens and len(banned | stopping.banned_before_min) == vocab_size:
        raise invalid(
            f"{_PARAMS}.min_new_tokens", "cannot be met, as every token stops or is banned"
        )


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
    bias = {}
    for key, value in entries.items():
        # One spelling for each id, so that "7" and "07" cannot disagree.
        is_decimal = key.isdecimal() and len(key) <= 10 and str(int(key)) == key
        if not is_decimal or int(key) >= vocab_size:
            raise invalid(field, f"{quote(key)} is not a token id from 0 to {vocab_size - 1}")
        if not value < math.inf:
            raise invalid(field, f"the bias of token {key} must be finite or -inf, got {value}")
        bias[int(key)] = value
    return bias


def _stopping(params: pb.SamplingParams, card: ModelCard) -> Stopping:
    vocab = card.vocab_size
    stop_ids = checks.token_ids(f"{_PARAMS}.stop_token_ids", params.stop_token_ids, vocab, vocab)
    ending = frozenset((*stop_ids, *card.eos_token_ids))
    most = params.max_new_tokens if params.HasField("max_new_tokens") else None
    field, least = f"{_PARAMS}.min_new_tokens", params.min_new_tokens
    if most is not None and least > most:
        raise invalid(field, f"must not exceed max_new_tokens, which is {most}, got {least}")
    return Stopping(
        max_new_tokens=most,
        token_ids=frozenset() if params.ignore_eos else ending,
        strings=checks.stop_strings(f"{_PARAMS}.stop", params.stop),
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


def _score_prompt_from(message: pb.GenerateRequest, length: int) -> int | None:
    if not message.return_logprob:
        return None
    start = checks.integer("logprob_start_len", message.logprob_start_len, -1, length)
    # The entry at the start itself is sent without a value.
    return start + 1 if 0 <= start < length else None
