"""GenerateRequest to a checked engine request."""

import math
from collections.abc import Callable, Mapping

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...card import ModelCard
from ...deployment import Deployment
from ...engine.request import Logprobs, Request, Sampling, Stopping
from .. import checks, limits
from ..errors import invalid, quote

EXTENSIONS = ("sampling_seed",)  # The keys of custom_params that mean something.

_PARAMS = "sampling_params"
_GREEDY_BELOW = 1e-6
_UNSERVED = (
    "return_hidden_states",
    "custom_logit_processor",
    "input_embeds",
    "lora_id",
    "require_reasoning",
)


def decode_generate(
    message: pb.GenerateRequest, deployment: Deployment, new_seed: Callable[[], int]
) -> Request:
    params, card = message.sampling_params, deployment.card
    request_id = checks.request_id("request_id", message.request_id)
    _refuse_unserved(message)
    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    interval = checks.integer(f"{_PARAMS}.stream_interval", params.stream_interval, 0, 2**31 - 1)
    seed = _seed(params)
    request = Request(
        request_id=request_id,
        prompt=prompt,
        seed=new_seed() if seed is None else seed,
        n=checks.integer(f"{_PARAMS}.n", params.n or 1, 1, limits.SAMPLES),
        sampling=_sampling(params, card.vocab_size),
        stopping=_stopping(params, card),
        logprobs=_logprobs(message, card.vocab_size),
        score_prompt_from=_score_prompt_from(message, len(prompt)),
        stream_interval=(interval or 1) if message.stream else None,
    )
    _check_some_token_is_left(request, card.vocab_size)
    return checks.reply_size("top_logprobs_num, token_ids_logprob", request, deployment.max_length)


def _check_some_token_is_left(request: Request, vocab_size: int) -> None:
    banned = {id_ for id_, bias in request.sampling.logit_bias.items() if bias == -math.inf}
    if len(banned) == vocab_size:
        raise invalid(f"{_PARAMS}.logit_bias", "bans every token")
    stopping = request.stopping
    if stopping.min_new_tokens and len(banned | stopping.banned_before_min) == vocab_size:
        raise invalid(
            f"{_PARAMS}.min_new_tokens", "cannot be met, as every token stops or is banned"
        )


def _refuse_unserved(message: pb.GenerateRequest) -> None:
    fields = [name for name in _UNSERVED if getattr(message, name)]
    fields += ["mm_inputs"] if message.mm_inputs.ListFields() else []
    fields += ["disaggregated_params"] if message.HasField("disaggregated_params") else []
    constraint = message.sampling_params.WhichOneof("constraint")
    if constraint and getattr(message.sampling_params, constraint):
        fields.append(f"{_PARAMS}.{constraint}")
    if fields:
        raise invalid(", ".join(fields), "not supported by this server")
    if rank := message.data_parallel_rank:
        raise invalid("data_parallel_rank", f"the only rank is 0, got {rank}")


def _seed(params: pb.SamplingParams) -> int | None:
    values = params.custom_params.fields
    for key in values:
        if key not in EXTENSIONS:
            known = ", ".join(EXTENSIONS)
            raise invalid(f"{_PARAMS}.custom_params", f"{quote(key)} is not one of {known}")
    if "sampling_seed" not in values or values["sampling_seed"].HasField("null_value"):
        return None
    field, value = f"{_PARAMS}.custom_params.sampling_seed", values["sampling_seed"]
    if not value.HasField("number_value"):
        raise invalid(field, f"must be a number, got a {value.WhichOneof('kind')}")
    return checks.integer(field, value.number_value, 0, limits.SEED)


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
