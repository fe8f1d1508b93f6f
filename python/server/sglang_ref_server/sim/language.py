"""What sim says: a hash of the tokens so far picks a stretch of fixed noise as the logits."""

import hashlib
import math
import re
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from .drawing import Floats
from .sampler import Choices, Chosen, choose

# A closer is a column of the logits, and how rarely it leads.
Closers = list[tuple[int, int]]

HIDDEN_SIZE = 32
_STRETCHES = 1 << 16
SPREAD = 1.5
_WORDLIKE = re.compile(rb"[a-z ]+")
# Tokens that are not wordlike start this low, so that free text is nearly always printable.
_ODD_TOKEN = -18.0
# EOS and the quote are the likeliest token once in this many positions, whatever the vocabulary's
# size, so that outputs and JSON strings end.
_EOS_EVERY, _QUOTE_EVERY = 64, 24
_MASK = 2**64 - 1


def next_state(state: int, token_id: int) -> int:
    state = (state + token_id + 1) * 0x9E3779B97F4A7C15 & _MASK
    return (state ^ state >> 29) * 0xBF58476D1CE4E5B9 & _MASK


class Language:
    """Turns a state, the hash of the tokens so far, into logits and a hidden vector.

    It is read-only, so workers share it.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.vocab_size = self.row_width = vocab_size
        self._stretches = noise_stretches(max(vocab_size, HIDDEN_SIZE))
        spelt = spellings(tokenizer, vocab_size)
        is_wordlike = [bool(_WORDLIKE.fullmatch(spelling)) for spelling in spelt]
        self._prior = np.where(is_wordlike, 0, _ODD_TOKEN).astype(np.float32)
        self._lead = SPREAD * (math.log(max(sum(is_wordlike), 1)) + 2) - _ODD_TOKEN
        quotes = [token for token, spelling in enumerate(spelt) if spelling == b'"']
        self._closers = closers(eos_ids, quotes)

    def logits(self, states: Sequence[int]) -> Floats:
        values = np.array(states, np.uint64)
        logits: Floats = self._stretches[(values >> 48).view(np.int64), : self.vocab_size]
        logits += self._prior
        raise_closers(logits, values, self._closers, self._lead)
        return logits

    def choose(self, states: Sequence[int], choices: Choices) -> Chosen:
        return choose(self.logits(states), choices)

    def hidden(self, states: Sequence[int]) -> Floats:
        hidden: Floats = self._stretches[[state >> 48 for state in states], :HIDDEN_SIZE] - SPREAD
        return hidden


def noise_stretches(width: int) -> Floats:
    """Return a row for each 16-bit number. It uses a hash, as numpy's generators may change."""
    bits = hashlib.shake_128(b"sim").digest(4 * (_STRETCHES + width))
    uniform = (np.frombuffer(bits, "<u4") + 0.5) / 2**32
    noise = (-SPREAD * np.log(uniform)).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(noise, width)


def closers(eos_columns: Sequence[int], quote_columns: Sequence[int]) -> Closers:
    ends = [(column, _EOS_EVERY) for column in eos_columns[:1]]
    return ends + [(column, _QUOTE_EVERY) for column in quote_columns[:1]]


def raise_closers(
    logits: Floats, states: npt.NDArray[np.uint64], closers: Closers, lead: float
) -> None:
    values = states >> 24
    for place, every in closers:
        column = logits[:, place]
        np.add(column, lead, out=column, where=values % every == every - 1)


def spellings(tokenizer: Tokenizer, vocab_size: int) -> list[bytes]:
    """Where we cannot follow the tokenizer's decoder, every ordinary token counts as a word."""
    try:
        return [tokenizer.token_bytes(token) for token in range(vocab_size)]
    except TokenizerError:
        specials, known = tokenizer.special_token_ids, tokenizer.vocab_size
        return [b"a" if id_ < known and id_ not in specials else b"" for id_ in range(vocab_size)]
