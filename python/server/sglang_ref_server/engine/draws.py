"""Random numbers that depend on where they are used, not on what was drawn before."""

import hashlib
import struct

_SPARE_BITS, _UNIT = 11, 2.0**-53  # A float has room for 53 of a hash's 64 bits.
_BLOCK = 16  # This many numbers are made at once, which costs less for each.
_POSITION, _HASHES = struct.Struct("<Q"), struct.Struct(f"<{_BLOCK}Q")


class Draws(dict[int, float]):
    """The number in [0, 1) for each position of one sample's output.

    It is a hash of the seed, the sample and the position. Only the latest few are kept.
    """

    __slots__ = ("_start",)

    def __init__(self, seed: int, sample: int) -> None:
        self._start = hashlib.blake2b(struct.pack("<QQ", seed, sample), digest_size=8)

    def __missing__(self, first: int) -> float:
        positions, start, digests = range(first, first + _BLOCK), self._start, []
        for position in map(_POSITION.pack, positions):
            hasher = start.copy()
            hasher.update(position)
            digests.append(hasher.digest())
        numbers = [(bits >> _SPARE_BITS) * _UNIT for bits in _HASHES.unpack(b"".join(digests))]
        self.clear()
        self.update(zip(positions, numbers, strict=True))
        return self[first]
