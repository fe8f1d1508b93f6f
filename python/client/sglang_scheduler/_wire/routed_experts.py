"""Routed experts, which every protocol sends as little-endian int32."""

import struct

from sglang_scheduler.errors import ProtocolError

ID_BYTES = 4


def rows_of(data: bytes, width: int) -> list[list[int]]:
    if not data:
        return []
    if width <= 0 or len(data) % (width * ID_BYTES):
        raise ProtocolError(f"the routed experts have {len(data)} bytes, which make no whole rows")
    return list(map(list, struct.iter_unpack(f"<{width}i", data)))
