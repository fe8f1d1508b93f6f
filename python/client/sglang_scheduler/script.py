"""Rules that make `sglang-ref-server` say or do exactly one thing, for `AdminClient.script`."""

import enum
import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

_MOST_COUNT = 2**32 - 1
_MOST_SECONDS = 86_400
_MOST_LOAD = 10**9  # Reports add two figures up, and send the sum as an int32.
_MOST_FLOAT32 = 3.4e38
_LEAST_LOGPROB = -10_000
_PATTERN_BYTES = 4096
_ARGUMENTS_DEPTH = 64
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_STATUSES = """CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
    INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"""
_ENDINGS = ("status", "error", "cut_after_tokens", "drop_after_tokens")
_EXCLUSIVE = (
    _ENDINGS,
    ("text", "tokens", "embedding"),
    ("tokens", "reasoning", "embedding"),
    ("tokens", "tool_calls", "embedding"),
    ("logprobs", "embedding"),
)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Rule:
    """Takes the Generate and Embed calls that meet all its conditions, unless an earlier rule does.

    Conditions: `request_id`; the prompt's text as `prompt`, `prompt_prefix`, `prompt_contains` or
    `prompt_regex`, in RE2's syntax; `prompt_ids_prefix`; the `nth` such call, from 1; a
    `probability`, whose draws a `seed` changes; at most so many `times`.

    Output: `text`, which EOS follows, or exact `tokens`; either may be a list with one entry a
    sample. `chunks` gives their sizes, and `interleave` the sample that sends each. `reasoning`
    comes before the text and `tool_calls` after it, both in the model's own markup; a call is
    `{"name": ..., "arguments": {...}}`. `logprobs` is a number, a list with one for each token, or
    such a list for each sample. `embedding` is the vector that an Embed call gets.

    Faults: `delay_s`, `chunk_delay_s`, `stall_after_tokens`; a `status` or an in-band `error` (an
    HTTP code) with a `message`, at `fail_after_tokens`; `cut_after_tokens`, which ends with OK and
    no complete; `drop_after_tokens`, which closes the connection; `repeat_index`, `unknown_index`,
    `unhealthy`; a reported `load`, with any of `running`, `waiting`, `waiting_tokens`,
    `token_usage` and `tokens_per_s`.
    """

    request_id: str | None = None
    prompt: str | None = None
    prompt_prefix: str | None = None
    prompt_contains: str | None = None
    prompt_regex: str | None = None
    prompt_ids_prefix: Sequence[int] = ()
    nth: int | None = None
    probability: float | None = None
    seed: int = 0
    times: int | None = None

    text: str | Sequence[str] | None = None
    tokens: Sequence[int] | Sequence[Sequence[int]] | None = None
    reasoning: str | None = None
    tool_calls: Sequence[Mapping[str, Any]] | None = None
    logprobs: float | Sequence[float] | Sequence[Sequence[float]] | None = None
    embedding: Sequence[float] | None = None
    chunks: Sequence[int] = ()
    interleave: Sequence[int] = ()

    delay_s: float = 0.0
    chunk_delay_s: float = 0.0
    stall_after_tokens: int | None = None
    status: str | enum.Enum | None = None
    error: int | None = None
    message: str | None = None
    fail_after_tokens: int = 0
    cut_after_tokens: int | None = None
    drop_after_tokens: int | None = None
    repeat_index: int | None = None
    unknown_index: int | None = None
    unhealthy: bool = False
    load: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                check = _CHECKS.get(field.name, _count)
                object.__setattr__(self, field.name, check(field.name, value))
        for names in _EXCLUSIVE:
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise ValueError(f"{given[0]} and {given[1]} exclude each other")
        if self.status is None and self.error is None:
            for name in ("message", "fail_after_tokens"):
                if getattr(self, name):
                    raise ValueError(f"{name} needs status or error")
        if self.seed and self.probability is None:
            raise ValueError("seed needs probability")

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return f"Rule({', '.join(f'{f.name}={v!r}' for f, v in values if v != f.default)})"

    def _by_sample(self, name: str) -> Sequence[Sequence[Any]]:
        """Return `tokens` or `logprobs` as one list for each sample."""
        if not isinstance(value := getattr(self, name), tuple):
            return [] if value is None else [[value]]
        return value if isinstance(value[0], tuple) else [value]


def _typed(name: str, value: Any, kinds: tuple[type, ...], description: str) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise TypeError(f"{name} must be {description}, got {reprlib.repr(value)}")
    return value


def _within(low: float, high: float, *kinds: type) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        _typed(name, value, (int, *kinds), "a number" if kinds else "a whole number")
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value!r:.80}")
        return value

    return check


_count = _within(0, _MOST_COUNT)
_share = _within(0, 1, float)
_logprob = _within(_LEAST_LOGPROB, 0, float)
_LOAD = {
    **dict.fromkeys(("running", "waiting", "waiting_tokens"), _within(0, _MOST_LOAD)),
    "token_usage": _share,
    "tokens_per_s": _within(0, _MOST_LOAD, float),
}


def _text(name: str, value: Any) -> Any:
    try:
        _typed(name, value, (str,), "text").encode()
    except UnicodeError:
        raise ValueError(f"{name} holds half of a surrogate pair") from None
    return value


def _list(name: str, value: Any, check: Callable[[str, Any], Any] = _count) -> tuple[Any, ...]:
    return tuple(check(name, each) for each in _typed(name, value, (list, tuple, range), "a list"))


def _filled(name: str, value: Any, check: Callable[[str, Any], Any] = _count) -> tuple[Any, ...]:
    if not (items := _list(name, value, check)):
        raise ValueError(f"{name} must not be empty")
    return items


def _texts(name: str, value: Any) -> Any:
    return _filled(name, value, _text) if isinstance(value, list | tuple) else _text(name, value)


def _tokens(name: str, value: Any) -> Any:
    is_nested = isinstance(value, list | tuple) and value and not isinstance(value[0], int)
    return _filled(name, value, _filled if is_nested else _count)


def _logprobs(name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return _logprob(name, value)
    if value and isinstance(value[0], list | tuple):
        return _filled(name, value, lambda name, each: _filled(name, each, _logprob))
    return _filled(name, value, _logprob)


def _vector(name: str, value: Any) -> Any:
    values = value.tolist() if hasattr(value, "tolist") else value  # Vectors are often arrays.
    return _filled(name, values, _within(-_MOST_FLOAT32, _MOST_FLOAT32, float))


def _pattern(name: str, value: Any) -> Any:
    if (size := len(_text(name, value).encode())) > _PATTERN_BYTES:
        raise ValueError(f"{name} may have at most {_PATTERN_BYTES} bytes, got {size}")
    return value


def _members(name: str, value: Any, known: Sequence[str]) -> dict[str, Any]:
    """Return those that are set."""
    for key in _typed(name, value, (Mapping,), f"an object with any of {', '.join(known)}"):
        if key not in known:
            raise ValueError(f"{name} may have only {', '.join(known)}, got {key!r:.80}")
    return {key: each for key, each in value.items() if each is not None}


def _load(name: str, value: Any) -> Any:
    if not (figures := _members(name, value, list(_LOAD))):
        raise ValueError(f"{name} must have one or more of {', '.join(_LOAD)}")
    return {key: _LOAD[key](f"{name} {key}", each) for key, each in figures.items()}


def _call(name: str, value: Any) -> dict[str, Any]:
    call = _members(f"{name} entry", value, ("name", "arguments"))
    if not _TOOL_NAME.fullmatch(tool := _text(f"{name} name", call.get("name"))):
        allowed = "1 to 128 ASCII letters, digits, '_', '-' and '.'"
        raise ValueError(f"{name} name must have {allowed}, got {tool!r:.80}")
    name, arguments = f"{name} arguments", call.get("arguments", {})
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} are not JSON: {error}") from None
    arguments = _typed(name, arguments, (Mapping,), "an object")
    return {"name": tool, "arguments": _json(name, arguments, 1)}


def _json(name: str, value: Any, depth: int) -> Any:
    """Return a copy that is made of JSON's own types."""
    if isinstance(value, Mapping | list | tuple):
        if depth > _ARGUMENTS_DEPTH:
            raise ValueError(f"{name} may be nested at most {_ARGUMENTS_DEPTH} deep")
        if isinstance(value, Mapping):
            return {_text(f"{name} key", k): _json(name, v, depth + 1) for k, v in value.items()}
        return [_json(name, each, depth + 1) for each in value]
    if isinstance(value, str):
        return _text(name, value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must hold only finite numbers, got {value}")
    return _typed(name, value, (int, float, bool, type(None)), "made of JSON values")


def _status(name: str, value: Any) -> str:
    code: str = value.name if isinstance(value, enum.Enum) else _text(name, value).upper()
    if code not in (known := _STATUSES.split()):
        raise ValueError(f"{name} must be one of {', '.join(known)}, got {code!r:.80}")
    return code


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("request_id", "prompt", "prompt_prefix", "prompt_contains", "message"), _text),
    **dict.fromkeys(("prompt_ids_prefix", "chunks", "interleave"), _list),
    **dict.fromkeys(("nth", "times"), _within(1, _MOST_COUNT)),
    **dict.fromkeys(("delay_s", "chunk_delay_s"), _within(0, _MOST_SECONDS, float)),
    "prompt_regex": _pattern,
    "probability": _share,
    "text": _texts,
    "tokens": _tokens,
    "reasoning": _text,
    "tool_calls": lambda name, value: _list(name, value, _call) or None,
    "logprobs": _logprobs,
    "embedding": _vector,
    "load": _load,
    "status": _status,
    "error": _within(400, 599),
    "unhealthy": lambda name, value: _typed(name, value, (bool,), "true or false"),
}
