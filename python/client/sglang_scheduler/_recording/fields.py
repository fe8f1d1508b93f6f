"""Finds and replaces values in a protobuf message by field number, and keeps its other bytes."""

from collections.abc import Callable, Sequence

from sglang_scheduler._protobuf_fields import FIXED_BYTES, LENGTH_DELIMITED, VARINT, Field, walk


def delimited_fields(data: bytes) -> list[Field] | None:
    """Return the strings, messages and packed lists, or None if the bytes are not a message."""
    found = []
    try:
        for field in walk(data):
            if field.wire_type == LENGTH_DELIMITED:
                found.append(field)
            elif field.wire_type != VARINT and field.wire_type not in FIXED_BYTES:
                return None
    except ValueError:
        return None
    return found


def rewritten(data: bytes, fields: list[Field], change: Callable[[int, bytes], bytes]) -> bytes:
    """Pass each field's number and value through `change`."""
    pieces, done = [], 0
    for number, _, tag_end, start, end in fields:
        old = data[start:end]
        if (new := change(number, old)) != old:
            pieces += [data[done:tag_end], _varint(len(new)), new]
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


def _varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])
