"""Checks of single values. Each names the field in its error, and returns what passed."""

import math
import re
import sys
from collections.abc import Sequence
from typing import TypeVar

from . import limits
from .errors import invalid, quote

Choice = TypeVar("Choice", bound=str)

# A version travels in a header, where commas separate versions.
_VERSION = re.compile(r"(?! )[ -+\--~]*(?<! )")


def number(field: str, value: float, low: float, high: float = math.inf) -> float:
    if abs(value) > sys.float_info.max:  # JSON has whole numbers that no float can hold.
        value = math.inf if value > 0 else -math.inf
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


def name(field: str, value: str) -> str:
    if not value:
        raise invalid(field, "must not be empty")
    count(field, len(value), limits.NAME_CHARS, "characters")
    return value


def version(field: str, value: str) -> str:
    count(field, len(value), limits.VERSION_CHARS, "characters")
    if not _VERSION.fullmatch(value):
        raise invalid(field, "must be printable ASCII, with no comma and no space at an end")
    return value


def one_of(field: str, value: str, choices: Sequence[Choice]) -> Choice:
    for choice in choices:
        if choice == value:
            return choice
    raise invalid(field, f"{quote(value)} is not one of {', '.join(choices)}")


def rank(field: str, value: int) -> None:
    if value:
        raise invalid(field, f"the only rank is 0, got {value}")


def token_ids(field: str, ids: Sequence[int], vocab_size: int, limit: int) -> tuple[int, ...]:
    count(field, len(ids), limit)
    checked = tuple(ids)
    for extreme in (max(checked), min(checked)) if checked else ():
        if not 0 <= extreme < vocab_size:
            raise invalid(field, f"{extreme} is outside the vocabulary of {vocab_size} tokens")
    return checked
