"""Finds the fields in a protobuf message's bytes, without its schema and without parsing it."""

from collections.abc import Iterator
from typing import NamedTuple

VARINT, LENGTH_DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}  # The keys are wire types.


class Field(NamedTuple):
    """Where a value lies in its message. Any other wire type, such as a group's, has no value."""

    number: int
    wire_type: int
    tag_end: int  # A value's length lies between this and `start`.
    start: int
    end: int


def walk(data: bytes) -> Iterator[Field]:
    """Raises ValueError on reaching bytes that are no field."""
    end = 0
    while end < len(data):
        tag, tag_end = _read_varint(data, end)
        number, wire_type, start = tag >> 3, tag & 7, tag_end
        if wire_type == VARINT:
            _, end = _read_varint(data, start)
        elif wire_type == LENGTH_DELIMITED:
            length, start = _read_varint(data, start)
            end = start + length
        else:
            end = start + FIXED_BYTES.get(wire_type, 0)
        if not number or end > len(data):
            raise ValueError("a field has no number or no end")
        yield Field(number, wire_type, tag_end, start, end)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")
