"""A caller's prompt and keywords, checked and with every default filled in.

SGLang's own servers check none of the ranges, and read some zeros as "unset".
"""

import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

_INT32_MAX = 2**31 - 1
# Floats travel as float32, where anything smaller would arrive as 0 and anything larger as inf.
_FLOAT32_MIN, _FLOAT32_MAX = 1.2e-38, 3.4e38


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """`GenerateOptions` describes the fields."""

    prompt: str | tuple[int, ...]
    stream: bool
    request_id: str
    decode: bool
    logprobs: bool
    n: int = 1
    max_new_tokens: int | None = 128
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    token_ids_logprob: tuple[int, ...] = ()
    prompt_logprobs: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    stream_interval: int | None = None
    custom_params: Mapping[str, Any] | None = None
    timeout_s: float | None = None


def parse_request(prompt: object, options: Mapping[str, object], *, stream: bool) -> Request:
    """Raise TypeError or ValueError, naming the keyword, for anything that cannot be sent."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(_unknown_keyword(name))
        if value is not None or name not in _NONE_IS_DEFAULT:
            fields[name] = _CHECKS[name](name, value)

    implying = [name for name in _IMPLY_LOGPROBS if fields.get(name)]
    if not fields.setdefault("logprobs", bool(implying)) and implying:
        raise ValueError(f"logprobs=False contradicts {implying[0]}")
    fields.setdefault("decode", isinstance(prompt, str))
    # One length for all, as upstream aborts every id that starts with the one it is given.
    fields.setdefault("request_id", os.urandom(16).hex())
    if isinstance(prompt, Set):
        raise TypeError("prompt must be a sequence of token ids, but a set has no order")
    if not isinstance(prompt, str):
        prompt = _token_ids("prompt", prompt)

    request = Request(prompt=prompt, stream=stream, **fields)
    if request.max_new_tokens is not None and request.min_new_tokens > request.max_new_tokens:
        raise ValueError(
            f"min_new_tokens must be at most max_new_tokens ({request.max_new_tokens}), "
            f"got {request.min_new_tokens}"
        )
    return request


def _unknown_keyword(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, _CHECKS, n=1)
    return f"unknown keyword {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


_Check = Callable[[str, Any], Any]


def _integer(low: int, high: int = _INT32_MAX) -> _Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value}")
        return operator.index(value)

    return check


def _number(low: float, high: float, allowed: str) -> _Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not low <= float(value) <= high:  # NaN fails too.
            raise ValueError(f"{name} must be {allowed}, got {value}")
        return float(value)

    return check


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    if not value:
        raise ValueError(f"{name} must not be an empty string")
    return value


def _top_k(name: str, value: Any) -> int:
    top_k: int = _integer(-1)(name, value)
    if top_k == 0:
        raise ValueError(f"{name} must be -1 (off) or at least 1, got 0")
    return top_k


def _token_limit(name: str, value: Any) -> int | None:
    return None if value is None else _integer(0)(name, value)


def _stops(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return tuple(check_text(name, stop) for stop in value)


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str | bytes | bytearray | Mapping):
        raise TypeError(f"{name} must be a sequence of token ids, got {type(value).__name__}")
    try:
        ids = tuple(map(operator.index, value))
    except TypeError as error:
        raise TypeError(f"{name} must be a sequence of token ids: {error}") from None
    for extreme in (min(ids), max(ids)) if ids else ():
        _integer(0)(f"a token id in {name}", extreme)
    return ids


def _mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, got {type(value).__name__}")
    return dict(value)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    token_id, bias = _integer(0), _number(-math.inf, _FLOAT32_MAX, "finite or -inf")
    return {
        token_id(f"a key of {name}", key): bias(f"{name}[{key}]", amount)
        for key, amount in _mapping(name, value).items()
    }


check_timeout = _number(_FLOAT32_MIN, 1e9, "above 0 and at most 1e9, or None")

_CHECKS: Mapping[str, _Check] = {
    "n": _integer(1),
    "max_new_tokens": _token_limit,
    "min_new_tokens": _integer(0),
    "temperature": _number(0, _FLOAT32_MAX, "finite and at least 0"),
    "top_p": _number(_FLOAT32_MIN, 1, "in (0, 1]"),
    "top_k": _top_k,
    "min_p": _number(0, 1, "in [0, 1]"),
    "frequency_penalty": _number(-2, 2, "in [-2, 2]"),
    "presence_penalty": _number(-2, 2, "in [-2, 2]"),
    "repetition_penalty": _number(_FLOAT32_MIN, 2, "in (0, 2]"),
    "logit_bias": _logit_bias,
    "seed": _integer(0),
    "stop": _stops,
    "stop_token_ids": _token_ids,
    "ignore_eos": _flag,
    "logprobs": _flag,
    "top_logprobs": _integer(0),
    "token_ids_logprob": _token_ids,
    "prompt_logprobs": _flag,
    "decode": _flag,
    "skip_special_tokens": _flag,
    "spaces_between_special_tokens": _flag,
    "no_stop_trim": _flag,
    "stream_interval": _integer(1),
    "custom_params": _mapping,
    "request_id": check_text,
    "timeout_s": check_timeout,
}
_IMPLY_LOGPROBS = ("top_logprobs", "token_ids_logprob", "prompt_logprobs")
_NONE_IS_DEFAULT = frozenset(
    {"logit_bias", "seed", "stop", "stop_token_ids", "token_ids_logprob", "decode"}
    | {"stream_interval", "custom_params", "request_id", "timeout_s"}
)
