"""Texts from outside a request that n-gram drafts are taken from, with their index."""

from array import array
from collections.abc import Sequence

from ..cancellation import stop_if_cancelled

SEPARATOR = 2**32 - 1  # It stands between documents, and is no token.

# Each length has a table. A short one finds more places, and a long one the better place.
_KEY_LENGTHS = (3, 6, 12)
_SLOTS_PER_TOKEN = 2  # An n-gram that loses its slot to another costs only a draft.
_MULTIPLIER = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1
_PIECE_TOKENS = 1 << 16  # Indexing takes so many at a time, which bounds its scratch memory.


def keys_of(ending: Sequence[int]) -> list[int]:
    """Hash the last tokens of a text for each table, as far as the text reaches."""
    keys, value = [], 0
    for length, token in enumerate(reversed(ending[-_KEY_LENGTHS[-1] :]), 1):
        value = (value + token + 1) * _MULTIPLIER & _MASK
        if length in _KEY_LENGTHS:
            keys.append(value >> 32)
    return keys


class Corpus:
    """Tokens, and hash tables from an n-gram to a place where it ends.

    Building one is slow, and is not for the engine's thread. It never changes afterwards, so any
    thread may read it. A lookup reads one slot of each table, however long the corpus is.
    """

    def __init__(self, tokens: "array[int]", longest_draft: int) -> None:
        self._tokens, self._longest_draft = tokens, longest_draft
        self._slots = _SLOTS_PER_TOKEN * len(tokens) + 1
        self._tables = _index(tokens, self._slots)

    def __len__(self) -> int:
        return len(self._tokens)

    def follow(self, ending: Sequence[int], keys: Sequence[int]) -> tuple[int, Sequence[int]]:
        """Return how many of the ending's last tokens the corpus has, and what comes after them."""
        tokens, best, place = self._tokens, 0, 0
        for table, key in zip(self._tables, keys, strict=False):
            end, matched = table[key % self._slots], 0
            most = min(len(ending), end)
            while matched < most and tokens[end - 1 - matched] == ending[-1 - matched]:
                matched += 1
            if matched > best:
                best, place = matched, end
        after = tokens[place : place + min(best, self._longest_draft)]
        return best, after[: after.index(SEPARATOR)] if SEPARATOR in after else after


def _index(tokens: "array[int]", slots: int) -> list[memoryview]:
    """Compute `keys_of` before each token at once. An empty slot has 0, where nothing ends."""
    import numpy as np  # The command's start and its --help do without it.

    padded = np.concatenate((np.full(_KEY_LENGTHS[-1], SEPARATOR, np.uint32), tokens))
    tables = {length: np.zeros(slots, np.uint32) for length in _KEY_LENGTHS}
    for start in range(0, len(tokens), _PIECE_TOKENS):
        stop_if_cancelled()
        places = np.arange(start, min(start + _PIECE_TOKENS, len(tokens)))
        places = places[padded[places + _KEY_LENGTHS[-1]] != SEPARATOR]
        values = np.zeros(len(places), np.uint64)
        for length in range(1, _KEY_LENGTHS[-1] + 1):
            values += padded[places + _KEY_LENGTHS[-1] - length]
            values = (values + np.uint64(1)) * np.uint64(_MULTIPLIER)
            if length in tables:
                tables[length][(values >> np.uint64(32)) % np.uint64(slots)] = places
    return [table.data for table in tables.values()]
