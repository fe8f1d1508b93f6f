"""Checks that every codec makes of a request's fields. Each returns the value that passed."""

import math
from collections.abc import Mapping, Sequence

from ..engine.request import Request
from . import limits
from .deployment import Deployment
from .errors import Infeasible, invalid


def number(field: str, value: float, low: float, high: float = math.inf) -> float:
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise invalid(field, f"must be {bounds}, got {value:.10g}")
    return value


def integer(field: str, value: float, low: int, high: int) -> int:
    if number(field, value, low, high) != int(value):
        raise invalid(field, f"must be a whole number, got {value:.10g}")
    return int(value)


def count(field: str, size: int, limit: int, unit: str = "entries") -> None:
    if size > limit:
        raise invalid(field, f"has {size} {unit}, but the limit is {limit}")


def request_id(field: str, value: str) -> str:
    if not value:
        raise invalid(field, "must not be empty")
    count(field, len(value), limits.NAME_CHARS, "characters")
    return value


def rank(field: str, value: int) -> None:
    if value:
        raise invalid(field, f"the only rank is 0, got {value}")


def token_ids(field: str, ids: Sequence[int], vocab_size: int, limit: int) -> tuple[int, ...]:
    count(field, len(ids), limit)
    checked = tuple(ids)
    if checked and (highest := max(checked)) >= vocab_size:
        raise invalid(field, f"{highest} is outside the vocabulary of {vocab_size} tokens")
    return checked


def prompt(field: str, ids: Sequence[int], deployment: Deployment) -> tuple[int, ...]:
    limit = deployment.max_prompt_length
    if not ids:
        raise invalid(field, "the prompt is empty")
    if len(ids) > limit:  # The clients read both numbers from this text.
        problem = f"the prompt has {len(ids)} tokens, but the limit is {limit}"
        raise invalid(field, problem, Infeasible)
    return token_ids(field, ids, deployment.metadata.vocab_size, limit)


def reply_size(field: str, request: Request, max_length: int) -> Request:
    length, wanted = len(request.prompt), request.logprobs
    scored = (length - (request.score_prompt_from or length)) * (1 + request.prompt_top)
    width = 1 + wanted.top + len(wanted.token_ids) if wanted else 0
    output = request.token_limit(max_length) * width
    for scope, size, limit in (
        ("one sample", scored + output, limits.LOGPROBS_PER_SAMPLE),
        ("all samples", scored + request.n * output, limits.LOGPROBS_PER_REQUEST),
    ):
        if size > limit:
            problem = f"{scope} could hold {size} logprobs, but the limit is {limit}"
            raise invalid(field, f"{problem}; ask for fewer, or lower the token limit")
    return request


def hidden_states_size(field: str, request: Request, deployment: Deployment) -> None:
    rows = len(request.prompt) + request.n * request.token_limit(deployment.max_length)
    size, limit = rows * deployment.capabilities.hidden_size, limits.HIDDEN_VALUES
    if request.hidden_states and size > limit:
        problem = f"they could have {size} values, but the limit is {limit}"
        raise invalid(field, f"{problem}; lower max_new_tokens")


def logit_bias(field: str, bias: Mapping[int, float], vocab_size: int) -> dict[int, float]:
    count(field, len(bias), vocab_size)
    for token_id, value in bias.items():
        if not 0 <= token_id < vocab_size:
            raise invalid(field, f"'{token_id}' is not a token id from 0 to {vocab_size - 1}")
        if not value < math.inf:
            problem = f"the bias of token {token_id} must be finite or -inf, got {value}"
            raise invalid(field, problem)
    return dict(bias)


def some_token_is_left(bias_field: str, min_field: str, request: Request, vocab_size: int) -> None:
    banned = {id_ for id_, bias in request.sampling.logit_bias.items() if bias == -math.inf}
    if len(banned) == vocab_size:
        raise invalid(bias_field, "bans every token")
    stopping = request.stopping
    if stopping.min_new_tokens and len(banned | stopping.banned_before_min) == vocab_size:
        raise invalid(min_field, "cannot be met, as every token stops or is banned")


def generates(deployment: Deployment, *, wanted: bool) -> None:
    if wanted and not deployment.capabilities.generates:
        raise invalid("Generate", "the loaded model only pools or classifies; call Embed")
    if deployment.capabilities.generates and not wanted:
        raise invalid("Embed", "the loaded model generates; start it with --is-embedding to pool")


def has_tokenizer(deployment: Deployment, uses: Mapping[str, object]) -> None:
    """`uses` holds the values of the fields that need one."""
    if deployment.config.skip_tokenizer_init and (field := next(filter(uses.get, uses), None)):
        raise invalid(field, "needs a tokenizer, but the server has --skip-tokenizer-init")


def stop_strings(field: str, stops: Sequence[str], limit: int) -> tuple[str, ...]:
    count(field, len(stops), limit)
    for stop in stops:
        if not stop:
            raise invalid(field, "must not hold an empty string")
        count(field, len(stop), limits.STOP_STRING_CHARS, "characters in one string")
    return tuple(stops)
