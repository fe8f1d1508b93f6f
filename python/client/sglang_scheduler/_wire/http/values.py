"""Checks on JSON's values, which `expecting_shape` turns into a `ProtocolError`."""

from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")


def typed(value: object, kind: type[_T]) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def field(values: Mapping[str, Any], name: str, default: _T) -> _T:
    """Return a value of the default's type, or the default in place of null or nothing."""
    if (value := values.get(name)) is None:
        return default
    try:
        return typed(number(value) if type(default) is float else value, type(default))
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def number(value: object) -> float:
    return float(value) if type(value) is int else typed(value, float)


def numbers(values: object) -> list[float]:
    return list(map(number, typed(values, list)))


def token_id(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**32:
        raise ValueError("a token id is not an integer of 32 bits")
    return value
