"""Reads a JSON object's fields by type, and names the one that is wrong."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from ..worker.errors import invalid
from .errors import Malformed

T = TypeVar("T")
D = TypeVar("D")

_NAMES: Mapping[type, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def typed(field: str, value: Any, kind: type[T]) -> T:
    """Return the value as `kind`. As in SGLang, 2.0 is a whole number, and 2 is a number."""
    if type(value) is kind:
        return value
    if kind is int and type(value) is float and value.is_integer():
        return cast(T, int(value))
    if kind is float and type(value) is int and value.bit_length() < 1024:
        return cast(T, float(value))
    raise invalid(field, f"must be {_NAMES[kind]}, got {_NAMES[type(value)]}", Malformed)


def typed_list(field: str, value: Any, kind: type[T]) -> list[T]:
    items = typed(field, value, list)
    if set(map(type, items)) <= {kind}:  # A prompt may have a million ids.
        return items
    return [typed(f"{field}[{place}]", item, kind) for place, item in enumerate(items)]


class Fields:
    """A JSON object from a caller. A null counts as absent, since callers spell out defaults."""

    def __init__(self, values: Mapping[str, Any], within: str = "") -> None:
        self.values, self._within = values, within

    def path(self, name: str) -> str:
        return self._within + name

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: type[T], default: D) -> T | D:
        return self.need(name, kind) if self.has(name) else default

    def need(self, name: str, kind: type[T]) -> T:
        if not self.has(name):
            raise invalid(self.path(name), "is required", Malformed)
        return typed(self.path(name), self.values[name], kind)

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        return typed_list(self.path(name), self.values[name], kind) if self.has(name) else []

    def inner(self, name: str) -> "Fields":
        return Fields(self.need(name, dict) if self.has(name) else {}, f"{self.path(name)}.")

    def refuse(self, *names: str) -> None:
        """Refuse fields that change what the real engine answers, unless they are empty."""
        for name in names:
            if self.values.get(name):
                raise invalid(self.path(name), "is not supported by this server")
