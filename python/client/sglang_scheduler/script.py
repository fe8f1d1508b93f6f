"""Rules that make `sglang-ref-server` say or do exactly one thing, for `AdminClient.script`."""

import enum
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

_MOST_COUNT = 2**32 - 1
_MOST_SECONDS = 86_400
_STATUSES = """CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED
    INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED"""
_ENDINGS = ("status", "error", "cut_after_tokens", "drop_after_tokens")


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Rule:
    """Takes the Generate and Embed calls that meet all its conditions, unless an earlier rule does.

    Conditions: `request_id`; the prompt's text as `prompt`, `prompt_prefix` or `prompt_contains`;
    `prompt_ids_prefix`; the `nth` such call, from 1; at most so many `times`.

    Output: `text`, which EOS follows, or exact `tokens`; either may be a list with one entry a
    sample. `chunks` gives their sizes, and `interleave` the sample that sends each.

    Faults: `delay_s`, `chunk_delay_s`, `stall_after_tokens`; a `status` or an in-band `error` (an
    HTTP code) with a `message`, at `fail_after_tokens`; `cut_after_tokens`, which ends with OK and
    no complete; `drop_after_tokens`, which closes the connection; `repeat_index`, `unknown_index`,
    `unhealthy`.
    """

    request_id: str | None = None
    prompt: str | None = None
    prompt_prefix: str | None = None
    prompt_contains: str | None = None
    prompt_ids_prefix: Sequence[int] = ()
    nth: int | None = None
    times: int | None = None

    text: str | Sequence[str] | None = None
    tokens: Sequence[int] | Sequence[Sequence[int]] | None = None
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

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                check = _CHECKS.get(field.name, _count)
                object.__setattr__(self, field.name, check(field.name, value))
        for names in (("text", "tokens"), _ENDINGS):
            if len(given := [name for name in names if getattr(self, name) is not None]) > 1:
                raise ValueError(f"{given[0]} and {given[1]} exclude each other")
        if self.status is None and self.error is None:
            for name in ("message", "fail_after_tokens"):
                if getattr(self, name):
                    raise ValueError(f"{name} needs status or error")

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return f"Rule({', '.join(f'{f.name}={v!r}' for f, v in values if v != f.default)})"


def _typed(name: str, value: Any, kinds: tuple[type, ...], description: str) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise TypeError(f"{name} must be {description}, got {reprlib.repr(value)}")
    return value


def _within(low: int, high: int, *kinds: type) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        _typed(name, value, (int, *kinds), "a number" if kinds else "a whole number")
        if not low <= value <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {value!r:.80}")
        return value

    return check


_count = _within(0, _MOST_COUNT)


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
    "text": _texts,
    "tokens": _tokens,
    "status": _status,
    "error": _within(400, 599),
    "unhealthy": lambda name, value: _typed(name, value, (bool,), "true or false"),
}
