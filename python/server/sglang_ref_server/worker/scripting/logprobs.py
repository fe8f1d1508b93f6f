"""Gives output tokens the logprobs that a rule asks for."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...engine.events import Token, Update
from ...engine.request import Logprobs

_LEAST_REST = 1e-30  # Beside a token that is certain, the others still need a finite logprob.


class LogprobRewriter:
    """Rewrites one call's updates, in order.

    Each position is a true distribution, in which the other tokens share the rest evenly.
    """

    def __init__(self, by_sample: Sequence[Sequence[float]], vocab_size: int) -> None:
        self._by_sample, self._vocab_size = by_sample, vocab_size
        self._seen: Counter[int] = Counter()

    def __call__(self, update: Update) -> Update:
        if (wanted := update.request.logprobs) is None:
            return update
        values = self._by_sample[update.index % len(self._by_sample)]
        placed = enumerate(update.tokens, self._seen[update.index])
        self._seen[update.index] += len(update.tokens)
        tokens = (self._token(t.token_id, values[at % len(values)], wanted) for at, t in placed)
        return replace(update, tokens=tuple(tokens))

    def _token(self, token_id: int, logprob: float, wanted: Logprobs) -> Token:
        size, logprob = self._vocab_size, float(logprob)
        rest = math.log(max(-math.expm1(logprob), _LEAST_REST) / (size - 1))
        first = token_id + (logprob < rest)  # The least likely token comes last.
        top_ids = [each % size for each in range(first, first + min(wanted.top, size))]

        def scores(ids: Sequence[int]) -> list[float]:
            return [logprob if each == token_id else rest for each in ids]

        rank = (1 if logprob > rest else size) if wanted.ranks else 0
        return Token(token_id, logprob, top_ids, scores(top_ids), scores(wanted.token_ids), rank)
