"""Typed access to a GGUF file's metadata, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from .header import Unreadable

T = TypeVar("T")


class Metadata:
    """The keys under one prefix. It notes which were read, so that the rest can be refused."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = f"{prefix}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in values.items()
            if key.startswith(self._prefix)
        }
        self.unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.unread.discard(key)
        value = self._values.get(key, default)
        if type(value) is not kind:
            raise self.error(key, f"must be of type {kind.__name__}")
        assert isinstance(value, kind)
        return value

    def count(self, key: str, default: int | None = None, *, maximum: int = 2**31 - 1) -> int:
        if not 0 < (value := self.get(key, int, default)) <= maximum:
            raise self.error(key, f"must be from 1 to {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.error(key, "must be positive")
        return value

    def each(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values: list[T] = self.get(key, list)
        if not all(type(value) is kind for value in values) or length not in (None, len(values)):
            raise self.error(key, f"must be a list of {length or 'some'} {kind.__name__} values")
        return values

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse a setting, unless it is absent or has a value that is served."""
        self.unread.discard(key)
        if self._values.get(key, allowed[0]) not in allowed:
            raise self.error(key, f"is served only as {' or '.join(map(repr, allowed))}")

    def error(self, key: str, problem: str) -> Unreadable:
        value = self._values.get(key)
        found = "nothing" if value is None else repr(value[:8] if type(value) is list else value)
        name = self._prefix + (key[:80] if key.isprintable() else f"{key!r:.80}")
        return Unreadable(f"{name} {problem}, got {found[:80]}")
