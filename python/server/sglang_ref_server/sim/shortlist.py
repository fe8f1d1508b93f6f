"""What sim says for a real model: a few hashed tokens are likely, and all others are alike."""

import math
import re
import zlib
from collections.abc import Sequence

import numpy as np

from sglang_scheduler.text import Tokenizer

from .drawing import Floats
from .language import SPREAD, closers, noise_stretches, raise_closers, spellings
from .sampler import Choices, Chosen
from .sparse_sampler import SparseLogits, choose

_WORDS_A_ROW = 32
_WORD = re.compile(rb" ?[a-z]{2,}")
_CHARACTER = re.compile(rb"[ -~\n]")
# Words start at a logit of 0, and the other listed tokens at these.
_LETTER, _OTHER = -4.0, -8.0
_WHOLE_TAIL = -6.0  # The tokens that are not listed weigh as much together as one of this logit.


class Shortlist:
    """Turns a state into logits whose cost does not depend on the size of the vocabulary.

    The state picks a few words. Every row also lists the ASCII characters and the EOS tokens, so a
    constraint nearly always leaves some tokens that differ. It is read-only, so workers share it.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int], hidden_size: int
    ) -> None:
        self._vocab_size, self._hidden_size = vocab_size, hidden_size
        spelt = spellings(tokenizer, min(vocab_size, tokenizer.vocab_size))
        # Of two tokens with one spelling the later counts, since byte fallbacks come first.
        ids = {text: token for token, text in enumerate(spelt) if token not in eos_ids}
        priors = {
            token: _LETTER if text.islower() else _OTHER
            for text, token in ids.items()
            if _CHARACTER.fullmatch(text)
        }
        priors |= dict.fromkeys(eos_ids, _OTHER)
        # A hash shuffles the words, so that a row has rare and common ones.
        words = [ids[text] for text in sorted(filter(_WORD.fullmatch, ids), key=zlib.crc32)]
        count = min(len(words), _WORDS_A_ROW)
        self._word_lists = np.lib.stride_tricks.sliding_window_view(np.array(words, np.intp), count)
        priors = priors or ({} if words else {0: _OTHER})  # A row lists at least one token.
        self._fixed_ids = np.array(list(priors), np.intp)
        self._prior = np.array([*priors.values(), *[0] * count], np.float32)
        self.row_width = len(self._prior)
        self._stretches = noise_stretches(max(self.row_width, hidden_size))
        columns = {token: column for column, token in enumerate(priors)}
        quotes = [columns[ids[b'"']]] if b'"' in ids else []
        self._closers = closers([columns[token] for token in eos_ids], quotes)
        self._lead = SPREAD * (math.log(_WORDS_A_ROW) + 2) - _OTHER

    def logits(self, states: Sequence[int]) -> SparseLogits:
        values, fixed = np.array(states, np.uint64), len(self._fixed_ids)
        ids = np.empty((len(states), self.row_width), np.intp)
        ids[:, :fixed] = self._fixed_ids
        ids[:, fixed:] = self._word_lists[(values >> 16) % len(self._word_lists)]
        logits = self._stretches[(values >> 48).view(np.int64), : self.row_width] + self._prior
        raise_closers(logits, values, self._closers, self._lead)
        return SparseLogits(ids, logits, _WHOLE_TAIL - math.log(self._vocab_size), self._vocab_size)

    def choose(self, states: Sequence[int], choices: Choices) -> Chosen:
        return choose(self.logits(states), choices)

    def hidden(self, states: Sequence[int]) -> Floats:
        rows = [state >> 48 for state in states]
        hidden: Floats = self._stretches[rows, : self._hidden_size] - SPREAD
        return hidden
