"""Random numbers that depend on where they are used, not on what was drawn before."""

import hashlib
import struct

_MANTISSA_BITS = 53


def uniform(seed: int, sample: int, position: int) -> float:
    """Return the number in [0, 1) that belongs to one output position of one sample."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, sample, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> (64 - _MANTISSA_BITS)) / (1 << _MANTISSA_BITS)
