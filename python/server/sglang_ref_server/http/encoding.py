"""Writes JSON. As with SGLang's writer, a number that is not finite becomes null."""

from collections.abc import Sequence
from typing import Any

import msgspec

Encoded = msgspec.Raw  # These bytes are JSON already, and are copied into the value around them.
encode = msgspec.json.Encoder().encode

_SLICE = 256  # Other threads get the interpreter's lock between two slices of a long list.


class GrowingList:
    """A JSON list that is written many times as it grows, while each item is encoded once."""

    __slots__ = ("_items",)

    def __init__(self) -> None:
        self._items = bytearray()

    def extend(self, items: Sequence[Any]) -> None:
        for start in range(0, len(items), _SLICE):
            self._items += b"," if self._items else b""
            self._items += encode(items[start : start + _SLICE])[1:-1]

    def encoded(self) -> Encoded:
        return Encoded(b"".join((b"[", self._items, b"]")))
