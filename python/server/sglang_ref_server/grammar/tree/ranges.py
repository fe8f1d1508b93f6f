"""Sets of characters, as sorted ranges of code points that include both ends."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
ALL: Ranges = ((0, 0xD7FF), (0xE000, _LAST))
# In UTF-8 these are each length's first code point, its marker, and the bits in its later bytes.
_LENGTHS = ((0x10000, 0xF0, 18), (0x800, 0xE0, 12), (0x80, 0xC0, 6), (0, 0, 0))


def of(text: Iterable[str]) -> Ranges:
    return merged((code, code) for code in map(ord, text))


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    return negated(negated(ranges))


def negated(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted([*ranges, _SURROGATES, (_LAST + 1, _LAST + 1)]):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def without(ranges: Ranges, others: Iterable[tuple[int, int]]) -> Ranges:
    return negated([*negated(ranges), *others])


DIGITS, SPACES = of("0123456789"), of(" \t\n\r\f\v")
WORD = merged([*DIGITS, (65, 90), (95, 95), (97, 122)])
CLASSES = {"d": DIGITS, "s": SPACES, "w": WORD}
UNESCAPED = negated([(0, 0x1F), *of('"\\')])  # A JSON string holds these as they are.


def first_bytes(ranges: Ranges) -> int:
    """Return a bit for each byte that one of these characters may begin with."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << _first_byte(high)) - (1 << _first_byte(low))
    return bits


def beginning_with(bits: int) -> Ranges:
    """Return all the characters that begin with one of these bytes."""
    return merged(block for byte, block in _BLOCKS.items() if bits >> byte & 1)


def pattern(ranges: Ranges) -> str:
    """Write a regex's set. Members go by number, since many are special there."""
    others = negated(ranges)
    is_negated = 0 < len(others) < len(ranges)
    members = (
        f"\\x{{{low:x}}}" + f"-\\x{{{high:x}}}" * (low < high)
        for low, high in (others if is_negated else ranges)
    )
    return f"[{'^' * is_negated}{''.join(members)}]"


def _first_byte(code: int) -> int:
    return next(marker | code >> shift for start, marker, shift in _LENGTHS if code >= start)


_BLOCKS = {
    marker | top: (max(top << shift, start), min(((top + 1) << shift) - 1, _LAST))
    for (start, marker, shift), end in zip(_LENGTHS, (_LAST, 0xFFFF, 0x7FF, 0x7F), strict=True)
    for top in range(start >> shift, (end >> shift) + 1)
}
