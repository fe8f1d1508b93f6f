"""Reads a JSON object's fields by type, and names the one that is wrong."""

import contextlib
import math
import re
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
_TRUTHS = {
    **dict.fromkeys((0, "0", "f", "n", "no", "off", "false"), False),
    **dict.fromkeys((1, "1", "t", "y", "yes", "on", "true"), True),
}
_WORD_CHARS = 40  # No longer string is read as a number.
_LAX_ITEMS = 4096  # Converting a longer list's items one by one would hold the event loop.


def typed(field: str, value: Any, kind: type[T], *, strict: bool = False) -> T:
    """Return the value as `kind`. As in SGLang, 2.0 is a whole number, and 2 is a number.

    Unless `strict`, so are "2" and true, and 1 and "yes" are true. Real trainers rely on that.
    """
    if type(value) is kind:
        return value
    given = value if strict else _lax(value, kind)
    if type(given) is kind:
        return given
    if kind is int and type(given) is float and given.is_integer():
        return cast(T, int(given))
    if kind is float and type(given) is int and given.bit_length() < 1024:
        return cast(T, float(given))
    raise invalid(field, f"must be {_NAMES[kind]}, got {_NAMES[type(value)]}", Malformed)


def _lax(value: Any, kind: type) -> Any:
    """Convert as pydantic does, which reads SGLang's bodies. Anything else is left as it is."""
    is_word = type(value) is str and len(value) <= _WORD_CHARS and value.isascii()
    if kind is bool and (is_word or type(value) in (int, float)):
        return _TRUTHS.get(value.lower() if is_word else value, value)
    if kind in (int, float) and (is_word or type(value) is bool):
        with contextlib.suppress(ValueError):
            number = kind(re.sub(r"\.0+$", "", value) if is_word else value)
            return number if math.isfinite(number) else value
    return value


def typed_list(field: str, value: Any, kind: type[T], *, strict: bool = False) -> list[T]:
    items = typed(field, value, list)
    if not (others := set(map(type, items)) - {kind}):  # A prompt may have a million ids.
        return items
    if len(items) <= _LAX_ITEMS:
        return [typed(f"{field}[{at}]", item, kind, strict=strict) for at, item in enumerate(items)]
    if kind is float and not (others := others - {int}):
        try:
            return cast(list[T], list(map(float, items)))
        except OverflowError:
            raise invalid(field, "has too large a number", Malformed) from None
    at = min(map(list(map(type, items)).index, others))
    problem = f"must be {_NAMES[kind]}, got {_NAMES[type(items[at])]}"
    raise invalid(f"{field}[{at}]", problem, Malformed)


class Fields:
    """A JSON object from a caller. A null counts as absent, since callers spell out defaults."""

    def __init__(
        self, values: Mapping[str, Any], within: str = "", *, strict: bool = False
    ) -> None:
        self.values, self._within, self._strict = values, within, strict

    def strictly(self) -> "Fields":
        """Return the same fields, where neither a string nor true counts as a number."""
        return Fields(self.values, self._within, strict=True)

    def path(self, name: str) -> str:
        return self._within + name

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: type[T], default: D) -> T | D:
        return self.need(name, kind) if self.has(name) else default

    def need(self, name: str, kind: type[T]) -> T:
        if not self.has(name):
            raise invalid(self.path(name), "is required", Malformed)
        return typed(self.path(name), self.values[name], kind, strict=self._strict)

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        items = self.get(name, list, None) or []
        return typed_list(self.path(name), items, kind, strict=self._strict)

    def inner(self, name: str) -> "Fields":
        values = self.get(name, dict, None) or {}
        return Fields(values, f"{self.path(name)}.", strict=self._strict)

    def refuse(self, *names: str) -> None:
        """Refuse fields that change what the real engine answers, unless they are empty."""
        for name in names:
            if self.values.get(name):
                raise invalid(self.path(name), "is not supported by this server")
