"""Lets a request's stop tokens end its constraint, as EOS does."""

from collections.abc import Collection

from ..engine.request import Constraint


class WithStopTokens:
    """A `Constraint` that allows the stop tokens exactly where the inner one allows `eos`.

    They thus match no text. Only an engine's thread advances it.
    """

    def __init__(self, inner: Constraint, stop_ids: Collection[int], eos: int) -> None:
        self._inner, self._stop_ids, self._eos = inner, stop_ids, eos
        self._follow()

    @property
    def is_throttled(self) -> bool:
        return self._inner.is_throttled

    def copy(self) -> "WithStopTokens":
        return WithStopTokens(self._inner.copy(), self._stop_ids, self._eos)

    def advance(self, token_id: int) -> str | None:
        problem = self._inner.advance(self._eos if token_id in self._stop_ids else token_id)
        self._follow()
        return problem

    def _follow(self) -> None:
        mask = bytearray(self._inner.allowed)
        may_end = mask[self._eos // 8] >> self._eos % 8 & 1
        for byte, bit in (divmod(token_id, 8) for token_id in self._stop_ids):
            mask[byte] = mask[byte] & ~(1 << bit) | may_end << bit
        self.allowed = bytes(mask)
        self.must_end, self.ended = self._inner.must_end, self._inner.ended
