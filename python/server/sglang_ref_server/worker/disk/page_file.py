"""The bytes of one page's file. docs/guides/disk-cache.md describes the format."""

import hashlib
import struct
from typing import NamedTuple

_MAGIC = b"SGLREFKV"
_VERSION = 1
_HEAD = struct.Struct("<8sI32s32sQ")
_CHECKSUM_BYTES = 32
OVERHEAD_BYTES = _HEAD.size + _CHECKSUM_BYTES


class PageName(NamedTuple):
    """Pages of equal names hold the same KV. Both parts are SHA-256 digests."""

    origin: bytes  # This covers the weights, and all else about the worker that changes the bits.
    prefix: bytes  # This covers the page's key and the keys of all pages before it.


def encode(name: PageName, kv: bytes) -> bytes:
    body = _head(name, len(kv)) + kv
    return body + hashlib.sha256(body).digest()


def decode(name: PageName, file: bytes) -> memoryview | None:
    """Return the KV, or None unless the file is this page, whole and in this version."""
    size, body = len(file) - OVERHEAD_BYTES, memoryview(file)[:-_CHECKSUM_BYTES]
    if size < 0 or not file.startswith(_head(name, size)):
        return None
    return body[_HEAD.size :] if file.endswith(hashlib.sha256(body).digest()) else None


def _head(name: PageName, size: int) -> bytes:
    return _HEAD.pack(_MAGIC, _VERSION, *name, size)
