"""Reads the fields of a structural tag's objects, and refuses the wrong ones by name."""

from collections.abc import Collection
from typing import Any, TypeVar

from ..lark import GrammarError

T = TypeVar("T")

_NAMES = {str: "a string", list: "a list", dict: "an object", int: "an integer"}
_MOST = 2**31 - 1


def get(spec: Any, key: str, kind: type[T]) -> T:
    if not isinstance(spec, dict) or type(value := spec.get(key)) is not kind:
        raise GrammarError(f"expected an object whose {key!r} is {_NAMES[kind]}, got {spec!r:.80}")
    return value


def items(spec: dict[str, Any], key: str) -> list[Any]:
    return [] if spec.get(key) is None else get(spec, key, list)


def filled(spec: Any, key: str) -> list[Any]:
    if not (found := get(spec, key, list)):
        raise GrammarError(f"{key} must not be empty")
    return found


def strings(spec: dict[str, Any], key: str) -> tuple[str, ...]:
    if not all(isinstance(each, str) and each for each in items(spec, key)):
        raise GrammarError(f"{key} must be strings that are not empty")
    return tuple(items(spec, key))


def flag(spec: dict[str, Any], key: str, default: bool = False) -> bool:
    if not isinstance(spec.get(key), bool | None):
        raise GrammarError(f"{key} must be true or false")
    return default if spec.get(key) is None else bool(spec[key])


def count(spec: dict[str, Any], key: str) -> int | None:
    if spec.get(key) is None:
        return None
    if not 0 <= (number := get(spec, key, int)) <= _MOST:
        raise GrammarError(f"{key} must be from 0 to {_MOST}, got {number!r:.80}")
    return number


def check_keys(spec: Any, known: Collection[str]) -> None:
    if not isinstance(spec, dict):
        raise GrammarError(f"expected an object, got {spec!r:.80}")
    # An empty value asks for nothing, and a later xgrammar may write out defaults that we lack.
    given = {key for key, value in spec.items() if value and (key, value) != ("style", "json")}
    if unknown := given - {*known, "type"}:
        raise GrammarError(f"the key {min(unknown)[:80]!r} is not supported")
