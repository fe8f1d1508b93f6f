"""GenerateRequest or EmbedRequest to a checked engine request."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....checkpoint.metadata import ModelMetadata
from ....engine.request import Logprobs, Request, Sampling, Stopping
from ....grammar import Kind
from ....worker import checks, executors, limits
from ....worker.deployment import Deployment
from ....worker.errors import invalid
from ....worker.generation.constraints import constraint_step
from ....worker.generation.pending import PendingRequest
from .images import decode_images

_PARAMS = "sampling_params"
# vLLM's default limits, which its clients have to live with.
_STOP_STRINGS, _STOP_TOKEN_IDS, _TOP_LOGPROBS = 4, 128, 20
_LOWEST_TEMPERATURE = 0.01
_UNSEEDED = -1
_KINDS: dict[str, Kind] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "grammar": "ebnf_grammar",
    "structural_tag": "structural_tag",
}


def decode_generate(
    message: pb.GenerateRequest, deployment: Deployment, new_seed: Callable[[], int]
) -> PendingRequest:
    params = message.sampling_params
    is_seeded = params.HasField("seed") and params.seed != _UNSEEDED
    request = _request(message, deployment, params.seed % 2**64 if is_seeded else new_seed())
    checks.has_tokenizer(deployment, {"text": message.text, f"{_PARAMS}.stop": params.stop})
    if (kept := params.truncate_prompt_tokens) != -1 and params.HasField("truncate_prompt_tokens"):
        checks.integer(f"{_PARAMS}.truncate_prompt_tokens", kept, 1, deployment.max_length)
    if message.text:
        checks.count("text", len(message.text), limits.TEXT_CHARS, "characters")
        order = PendingRequest(request, is_seeded=is_seeded).then(
            partial(_tokenize, message, deployment)
        )
    else:
        field = "tokenized.input_ids" if message.HasField("tokenized") else "input"
        prompt = _prompt(field, message.tokenized.input_ids, params, deployment)
        order = PendingRequest(replace(request, prompt=prompt), is_seeded=is_seeded)
    if add_images := decode_images(message, deployment):
        order = order.then(add_images)
    field = f"{_PARAMS}.logprobs, {_PARAMS}.prompt_logprobs"
    order = order.changed(lambda final: checks.reply_size(field, final, deployment.max_length))
    if name := params.WhichOneof("constraint"):
        kind, text = _constraint(name, params)
        if text:
            order = order.then(constraint_step(f"{_PARAMS}.{name}", kind, text, deployment))
    return order


def decode_embed(message: pb.EmbedRequest, deployment: Deployment) -> PendingRequest:
    checks.generates(deployment, wanted=False)
    request_id = checks.request_id("request_id", message.request_id)
    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    return PendingRequest(Request(request_id=request_id, prompt=prompt, generates=False))


def _request(message: pb.GenerateRequest, deployment: Deployment, seed: int) -> Request:
    """Without its prompt."""
    params, metadata = message.sampling_params, deployment.metadata
    checks.generates(deployment, wanted=True)
    checks.rank("data_parallel_rank", message.data_parallel_rank)
    most = min(_TOP_LOGPROBS, metadata.vocab_size)
    top = checks.integer(f"{_PARAMS}.logprobs", params.logprobs, 0, most)
    request = Request(
        request_id=checks.request_id("request_id", message.request_id),
        prompt=(),
        seed=seed,
        consecutive_seeds=True,
        n=checks.integer(f"{_PARAMS}.n", params.n or 1, 1, limits.SAMPLES),
        sampling=_sampling(params, metadata.vocab_size),
        stopping=_stopping(params, metadata),
        logprobs=Logprobs(top=top, raw=True) if params.HasField("logprobs") else None,
        score_prompt_from=1 if params.HasField("prompt_logprobs") else None,
        prompt_top=checks.integer(f"{_PARAMS}.prompt_logprobs", params.prompt_logprobs, 0, most),
        stream_interval=1 if message.stream else None,
    )
    if request.n > 1 and not request.sampling.temperature:
        raise invalid(f"{_PARAMS}.n", f"must be 1 when the temperature is 0, got {request.n}")
    fields = f"{_PARAMS}.logit_bias", f"{_PARAMS}.min_tokens"
    checks.some_token_is_left(*fields, request, metadata.vocab_size)
    return request


async def _tokenize(
    message: pb.GenerateRequest, deployment: Deployment, request: Request
) -> Request:
    assert deployment.tokenizer is not None
    ids = await executors.run(executors.TEXT, partial(deployment.tokenizer.encode, message.text))
    return replace(request, prompt=_prompt("text", ids, message.sampling_params, deployment))


def _prompt(
    field: str, ids: Sequence[int], params: pb.SamplingParams, deployment: Deployment
) -> tuple[int, ...]:
    if kept := params.truncate_prompt_tokens:
        ids = ids[-(deployment.max_prompt_length if kept == -1 else kept) :]
    return checks.prompt(field, ids, deployment)


def _sampling(params: pb.SamplingParams, vocab_size: int) -> Sampling:
    def number(name: str, low: float, high: float = math.inf) -> float:
        return checks.number(f"{_PARAMS}.{name}", getattr(params, name), low, high)

    temperature = number("temperature", 0, 2) if params.HasField("temperature") else 1.0
    return Sampling(
        temperature=temperature and max(temperature, _LOWEST_TEMPERATURE),
        top_k=params.top_k if 0 < params.top_k < vocab_size else None,
        top_p=number("top_p", 0, 1) or 1.0,
        min_p=number("min_p", 0, 1),
        frequency_penalty=number("frequency_penalty", -2, 2),
        presence_penalty=number("presence_penalty", -2, 2),
        repetition_penalty=number("repetition_penalty", 0) or 1.0,
        logit_bias=checks.logit_bias(f"{_PARAMS}.logit_bias", params.logit_bias, vocab_size),
        penalises_prompt=True,
        bias_first=True,
        renormalises=True,
    )


def _stopping(params: pb.SamplingParams, metadata: ModelMetadata) -> Stopping:
    field = f"{_PARAMS}.stop_token_ids"
    stop_ids = checks.token_ids(field, params.stop_token_ids, metadata.vocab_size, _STOP_TOKEN_IDS)
    ending = frozenset((*stop_ids, *metadata.eos_token_ids))
    most, least = None, params.min_tokens
    if params.HasField("max_tokens"):
        most = checks.integer(f"{_PARAMS}.max_tokens", params.max_tokens, 1, 2**32 - 1)
        if least > most:
            problem = f"must not exceed max_tokens, which is {most}, got {least}"
            raise invalid(f"{_PARAMS}.min_tokens", problem)
    return Stopping(
        max_new_tokens=most,
        token_ids=frozenset(stop_ids) if params.ignore_eos else ending,
        strings=checks.stop_strings(f"{_PARAMS}.stop", params.stop, _STOP_STRINGS),
        min_new_tokens=least,
        banned_before_min=ending,
        strings_before_min=False,
        strings_see_special_tokens=not params.skip_special_tokens,
    )


def _constraint(name: str, params: pb.SamplingParams) -> tuple[Kind, str]:
    if name == "json_object":
        return "json_schema", '{"type": "object"}' if params.json_object else ""
    if name != "choice":
        return _KINDS[name], getattr(params, name)
    field, choices = f"{_PARAMS}.choice", params.choice.choices
    if not choices:
        raise invalid(field, "must hold at least one string")
    size = len(choices) + sum(map(len, choices))
    checks.count(field, size, limits.GRAMMAR_CHARS, "characters")
    escapes = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
    return "regex", f"({'|'.join(choice.translate(escapes) for choice in choices)})"
