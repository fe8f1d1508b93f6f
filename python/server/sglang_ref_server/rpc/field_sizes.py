"""Refuses an oversized field from a message's bytes. Parsing it would hold up every stream."""

from collections.abc import Iterator

from google.protobuf.message import Message

from ..worker import checks, limits

# These fields are plain bytes or floats, which parse as fast as they copy.
_BULK = frozenset({"mm_inputs", "media_refs", "media", "image_data", "input_embeds", "data"})
_MOST_FIELDS = 10_000
_FIXED_BYTES = {1: 8, 5: 4}  # The keys are wire types.
_VARINT, _SIZED = 0, 2


def check(kind: type[Message], data: bytes) -> None:
    if len(data) <= limits.FIELD_BYTES:
        return
    sizes: dict[int, int] = {}
    for number, size in _fields(data):
        sizes[number] = sizes.get(number, 0) + size
    for field in kind.DESCRIPTOR.fields:
        if field.name not in _BULK:
            checks.count(field.name, sizes.get(field.number, 0), limits.FIELD_BYTES, "bytes")


def _fields(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield each field's number and size, and leave whatever is malformed to the parser."""
    place = 0
    for _ in range(_MOST_FIELDS):
        tag, place = _varint(data, place)
        number, wire_type, size = tag >> 3, tag & 7, _FIXED_BYTES.get(tag & 7, 0)
        if wire_type in (_VARINT, _SIZED):
            value, place = _varint(data, place)
            size = value if wire_type == _SIZED else 0
        place += size
        if not number or place > len(data):
            return
        yield number, size


def _varint(data: bytes, place: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[place : place + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, place + count + 1
    return 0, len(data) + 1
