"""Refuses an oversized field from a message's bytes. Parsing it would hold up every stream."""

import contextlib
import itertools

from google.protobuf.message import Message

from sglang_scheduler._protobuf_fields import walk

from ..worker import checks, limits

# These fields are plain bytes or floats, which parse as fast as they copy.
_BULK = frozenset({"mm_inputs", "media_refs", "media", "image_data", "input_embeds", "data"})
_MOST_FIELDS = 10_000


def check(kind: type[Message], data: bytes) -> None:
    if len(data) <= limits.FIELD_BYTES:
        return
    sizes: dict[int, int] = {}
    with contextlib.suppress(ValueError):  # The parser refuses whatever is malformed.
        for each in itertools.islice(walk(data), _MOST_FIELDS):
            sizes[each.number] = sizes.get(each.number, 0) + each.end - each.start
    for field in kind.DESCRIPTOR.fields:
        if field.name not in _BULK:
            checks.count(field.name, sizes.get(field.number, 0), limits.FIELD_BYTES, "bytes")
