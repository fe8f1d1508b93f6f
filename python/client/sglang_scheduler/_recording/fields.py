"""Finds and replaces values in a protobuf message by field number, and keeps its other bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # The keys are wire types.


class Field(NamedTuple):
    """Where a string, a message or a packed list lies in the message that holds it."""

    number: int
    length_at: int
    start: int
    end: int


def delimited_fields(data: bytes) -> list[Field] | None:
    """Return None if the bytes are not a message."""
    found, at = [], 0
    try:
        while at < len(data):
            tag, at = _read_varint(data, at)
            if tag >> 3 == 0:
                return None
            if tag & 7 == _VARINT:
                _, at = _read_varint(data, at)
            elif tag & 7 == _LENGTH_DELIMITED:
                length, start = _read_varint(data, at)
                found.append(Field(tag >> 3, at, start, start + length))
                at = start + length
            else:
                at += _FIXED_BYTES[tag & 7]
    except (KeyError, ValueError):
        return None
    return found if at == len(data) else None


def rewritten(data: bytes, fields: list[Field], change: Callable[[int, bytes], bytes]) -> bytes:
    """Pass each field's number and value through `change`."""
    pieces, done = [], 0
    for number, length_at, start, end in fields:
        old = data[start:end]
        if (new := change(number, old)) != old:
            pieces += [data[done:length_at], _varint(len(new)), new]
            done = end
    return b"".join([*pieces, data[done:]])


def replaced(data: bytes, path: Sequence[int], change: Callable[[bytes], bytes]) -> bytes:
    """Pass each string or message at the end of a path of field numbers through `change`.

    Bytes that are not a message come back as they are.
    """
    if not path:
        return change(data)
    fields = [each for each in delimited_fields(data) or () if each.number == path[0]]
    return rewritten(data, fields, lambda _, value: replaced(value, path[1:], change))


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
