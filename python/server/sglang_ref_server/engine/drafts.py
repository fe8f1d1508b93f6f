"""Guesses a sample's next tokens from what followed its last few, in its text or in a corpus."""

from collections.abc import Callable, Sequence

from .corpus import Corpus, keys_of

TokenReader = Callable[[int, int], tuple[int, ...]]

# The drafter looks for endings of these lengths. A longer match earns a longer draft.
_MATCH_LENGTHS = (3, 4, 6, 8, 12, 16, 32)


class Drafter:
    """Makes n-gram drafts for one sample, on the engine's thread.

    After a wholly rejected draft it asks for a longer match, and after an accepted token for a
    shorter one again.
    """

    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        self._history = ""  # Each token is one character, so that the search runs in C.
        self._distrust = 0  # This many of the shortest match lengths no longer earn a draft.

    def draft(
        self, tokens: TokenReader, length: int, limit: int, corpora: Sequence[Corpus] = ()
    ) -> tuple[int, ...]:
        """Guess at most `limit` tokens to follow the sample's first `length`."""
        self._history += "".join(map(chr, tokens(len(self._history), length)))
        history, guess, to_beat = self._history, "", _MATCH_LENGTHS[self._distrust] - 1
        for matched in _MATCH_LENGTHS[self._distrust :]:
            start = history.rfind(history[-matched:], 0, length - 1)
            if start < 0:
                break
            guess = history[start + matched : start + matched + min(matched, limit)]
            to_beat = matched
        draft = tuple(map(ord, guess))
        if corpora:
            ending = tokens(max(length - _MATCH_LENGTHS[-1], 0), length)
            keys = keys_of(ending)
            for corpus in corpora:
                matched, after = corpus.follow(ending, keys)
                if matched > to_beat:
                    draft, to_beat = tuple(after[:limit]), matched
        return draft

    def learn(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        step = -1 if accepted else 1
        self._distrust = min(max(self._distrust + step, 0), len(_MATCH_LENGTHS) - 1)
