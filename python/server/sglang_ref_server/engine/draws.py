"""Random numbers that depend on where they are used, not on what was drawn before."""

import hashlib
import struct

_MANTISSA_BITS = 53


class Draws:
    """The random numbers of one sample. Each is a hash of the seed, the sample and a position."""

    def __init__(self, seed: int, sample: int) -> None:
        self._start = hashlib.blake2b(struct.pack("<QQ", seed, sample), digest_size=8)

    def uniform(self, position: int) -> float:
        """Return the number in [0, 1) that belongs to one output position."""
        hasher = self._start.copy()
        hasher.update(position.to_bytes(8, "little"))
        bits = int.from_bytes(hasher.digest(), "little") >> (64 - _MANTISSA_BITS)
        return bits / (1 << _MANTISSA_BITS)
