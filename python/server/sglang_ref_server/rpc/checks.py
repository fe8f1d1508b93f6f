"""Checks that every codec makes of a request's fields. Each returns the value that passed."""

import math
from collections.abc import Sequence

from ..deployment import Deployment
from ..engine.request import Request
from . import limits
from .errors import invalid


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
        raise invalid(field, f"the prompt has {len(ids)} tokens, but the limit is {limit}")
    return token_ids(field, ids, deployment.card.vocab_size, limit)


def reply_size(field: str, request: Request, max_length: int) -> Request:
    if (wanted := request.logprobs) is not None:
        length = len(request.prompt)
        scored = (length - (request.score_prompt_from or length)) * (1 + wanted.top)
        output = request.token_limit(max_length) * (1 + wanted.top + len(wanted.token_ids))
        for scope, size, limit in (
            ("one sample", scored + output, limits.LOGPROBS_PER_SAMPLE),
            ("all samples", scored + request.n * output, limits.LOGPROBS_PER_REQUEST),
        ):
            if size > limit:
                problem = f"{scope} could hold {size} logprobs, but the limit is {limit}"
                raise invalid(field, f"{problem}; ask for fewer, or lower max_new_tokens")
    return request


def hidden_states_size(field: str, request: Request, deployment: Deployment) -> None:
    rows = len(request.prompt) + request.n * request.token_limit(deployment.max_length)
    size, limit = rows * deployment.features.hidden_size, limits.HIDDEN_VALUES
    if request.hidden_states and size > limit:
        problem = f"they could have {size} values, but the limit is {limit}"
        raise invalid(field, f"{problem}; lower max_new_tokens")


def stop_strings(field: str, stops: Sequence[str]) -> tuple[str, ...]:
    count(field, len(stops), limits.STOP_STRINGS)
    for stop in stops:
        if not stop:
            raise invalid(field, "must not hold an empty string")
        count(field, len(stop), limits.STOP_STRING_CHARS, "characters in one string")
    return tuple(stops)
