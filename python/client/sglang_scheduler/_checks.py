"""Checks of single arguments. Each raises TypeError or ValueError that names it, or returns it."""

import contextlib
import json
import math
import numbers
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sglang_scheduler.text._schemas import closed

_INT32_MAX = 2**31 - 1
# Floats travel as float32, where anything smaller would arrive as 0 and anything larger as inf.
FLOAT32_MIN, FLOAT32_MAX = 1.2e-38, 3.4e38
_STRUCT_DEPTH = (
    99  # Parsers read 100 levels of messages, and the sampling parameters are the first.
)
_URL = re.compile(r"data:|https?://", re.IGNORECASE)

Check = Callable[[str, Any], Any]


def shown(value: object) -> str:
    """Return a short `repr`, which works for a value of any depth."""
    return reprlib.repr(value)


def integer(low: int, high: int = _INT32_MAX) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {shown(value)}")
        if not low <= (whole := operator.index(value)) <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {whole}")
        return whole

    return check


def number(low: float, high: float, allowed: str) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {shown(value)}")
        with contextlib.suppress(OverflowError):  # An integer can be too large for a float.
            if low <= float(value) <= high:  # NaN fails too.
                return float(value)
        raise ValueError(f"{name} must be {allowed}, got {value}")

    return check


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {shown(value)}")
    return value


def check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {shown(value)}")
    if not value:
        raise ValueError(f"{name} must not be an empty string")
    return unicode(name, value)


def unicode(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{name} holds half of a surrogate pair") from None
    return text


def is_table(value: object) -> bool:
    """Return whether this is a data frame, a loop over which gives its columns and not its rows."""
    return hasattr(value, "columns")


def listed(name: str, value: Any) -> list[Any]:
    """Refuse whatever a loop would misread, as its characters, its keys or its columns."""
    if is_table(value):
        raise TypeError(f'{name} must be a list, not a table. Pass a column, or to_dict("records")')
    if isinstance(value, str | bytes | bytearray | Mapping):
        raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    try:
        items = iter(value)
    except TypeError:
        raise TypeError(f"{name} must be a list, got {type(value).__name__}") from None
    return list(items)


def top_k(name: str, value: Any) -> int:
    count: int = integer(-1)(name, value)
    if count == 0:
        raise ValueError(f"{name} must be -1 (off) or at least 1, got 0")
    return count


def token_limit(name: str, value: Any) -> int | None:
    return None if value is None else integer(0)(name, value)


def stops(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    return tuple(check_text(name, stop) for stop in value)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str | bytes | bytearray | Mapping) or is_table(value):
        raise TypeError(f"{name} must be a sequence of token ids, got {type(value).__name__}")
    try:
        ids = tuple(map(operator.index, value))
    except TypeError as error:
        raise TypeError(f"{name} must be a sequence of token ids: {error}") from None
    for extreme in (min(ids), max(ids)) if ids else ():
        integer(0)(f"a token id in {name}", extreme)
    return ids


def mapping(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, got {type(value).__name__}")
    return dict(value)


def struct(name: str, value: Any) -> dict[Any, Any]:
    """Check a mapping that travels as protobuf's Struct."""
    if not _fits(entries := mapping(name, value), _STRUCT_DEPTH):
        raise ValueError(f"{name} is nested too deeply for protobuf")
    return entries


def _fits(value: object, room: int) -> bool:
    """A mapping takes three levels of messages, and a list two."""
    if room < 0:
        return False
    if isinstance(value, Mapping):
        return all(_fits(each, room - 3) for each in value.values())
    return not isinstance(value, list | tuple) or all(_fits(each, room - 2) for each in value)


def logit_bias(name: str, value: Any) -> dict[int, float]:
    token_id, bias = integer(0), number(-math.inf, FLOAT32_MAX, "finite or -inf")
    return {
        token_id(f"a key of {name}", key): bias(f"{name}[{key}]", amount)
        for key, amount in mapping(name, value).items()
    }


check_timeout = number(FLOAT32_MIN, 1e9, "above 0 and at most 1e9, or None")


def json_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return check_text(name, value)
    try:
        return json.dumps(mapping(name, value), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be JSON text or a mapping of JSON values: {error}") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None


def schema(name: str, value: Any) -> str:
    is_model = isinstance(value, type) and hasattr(value, "model_json_schema")
    return json_text(name, closed(value.model_json_schema()) if is_model else value)


def images(name: str, value: Any) -> tuple[bytes | str, ...]:
    """A string is only ever a URL, so that text from elsewhere cannot name a local file."""
    value = listed(name, value)
    read = tuple(
        Path(each).read_bytes() if isinstance(each, os.PathLike) else each for each in value
    )
    for each in read:
        if not isinstance(each, bytes) and not (isinstance(each, str) and _URL.match(each)):
            raise TypeError(
                f"an image must be bytes, a Path, or a data or http URL, got {shown(each)}"
            )
    return read


def vectors(name: str, value: Any) -> list[list[float]]:
    try:
        rows = [
            list(map(float, row)) for row in (value.tolist() if hasattr(value, "tolist") else value)
        ]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a vector of numbers for each token") from None
    except OverflowError:
        raise ValueError(f"{name} holds a number that is too large") from None
    if len(set(map(len, rows))) != 1:
        raise ValueError(f"{name} must hold vectors of one length")
    if not rows[0]:  # Nothing would be sent, so the server would use the tokens' own embeddings.
        raise ValueError(f"{name} must not hold empty vectors")
    return rows


def metadata(name: str, value: Any) -> tuple[tuple[str, str], ...]:
    pairs = tuple((str(key).lower(), each) for key, each in mapping(name, value).items())
    for key, each in pairs:  # A value may be a secret, so it is never shown.
        if not re.fullmatch(r"[a-z0-9_.-]+", key) or key.endswith("-bin"):
            raise ValueError(f"{name} has the invalid key {key!r}")
        if not (isinstance(each, str) and each.isascii() and each.isprintable()):
            raise ValueError(f"{name}[{key!r}] must be printable ASCII text")
    return pairs
