"""Finds and replaces values in a protobuf message by field number, and keeps its other bytes."""

from collections.abc import Callable, Iterator, Sequence

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # The keys are wire types.


def replaced(data: bytes, path: Sequence[int], change: Callable[[bytes], bytes]) -> bytes:
    """Pass each string or message at the end of a path of field numbers through `change`.

    Bytes that are not a message come back as they are.
    """
    if not path:
        return change(data)
    try:
        found = [each for each in _delimited(data) if each[0] == path[0]]
    except ValueError:
        return data
    pieces, done = [], 0
    for _, length_at, start, end in found:
        value = replaced(data[start:end], path[1:], change)
        pieces += [data[done:length_at], _varint(len(value)), value]
        done = end
    return b"".join([*pieces, data[done:]])


def _delimited(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Yield each such field's number, where its length is, and where its value starts and ends."""
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _read_varint(data, at)
        elif tag & 7 == _LENGTH_DELIMITED:
            length, start = _read_varint(data, at)
            yield tag >> 3, at, start, start + length
            at = start + length
        elif tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
        else:
            raise ValueError("unknown wire type")
    if at > len(data):
        raise ValueError("the last field is cut off")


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
