"""Lets a request's stop tokens end its constraint, as EOS does."""

from collections.abc import Collection

from ..engine.request import Constraint


class WithStopTokens:
    """A `Constraint` that allows the stop tokens exactly where the inner one allows `eos`.

    They thus match no text, but for one that `may_complete` it, as the end of a tag does. Only an
    engine's thread advances it.
    """

    def __init__(
        self, inner: Constraint, stop_ids: Collection[int], eos: int, *, may_complete: bool
    ) -> None:
        self._inner, self._stop_ids, self._eos = inner, stop_ids, eos
        self._may_complete = may_complete
        self._follow()

    @property
    def is_throttled(self) -> bool:
        return self._inner.is_throttled

    def copy(self) -> "WithStopTokens":
        return WithStopTokens(
            self._inner.copy(), self._stop_ids, self._eos, may_complete=self._may_complete
        )

    def advance(self, token_id: int) -> str | None:
        if token_id in self._stop_ids and not _allows(self._inner, self._eos):
            self._inner.advance(token_id)  # It has been tried on a copy.
        problem = self._inner.advance(self._eos if token_id in self._stop_ids else token_id)
        self._follow()
        return problem

    def _follow(self) -> None:
        mask = bytearray(self._inner.allowed)
        may_end = _allows(self._inner, self._eos)
        for token_id in self._stop_ids:
            byte, bit = divmod(token_id, 8)
            mask[byte] = mask[byte] & ~(1 << bit) | (may_end or self._completes(token_id)) << bit
        self.allowed = bytes(mask)
        self.must_end, self.ended = self._inner.must_end, self._inner.ended

    def _completes(self, token_id: int) -> bool:
        if not self._may_complete or not _allows(self._inner, token_id):
            return False
        after = self._inner.copy()
        return after.advance(token_id) is None and (after.ended or _allows(after, self._eos))


def _allows(constraint: Constraint, token_id: int) -> bool:
    return bool(constraint.allowed[token_id // 8] >> token_id % 8 & 1)
