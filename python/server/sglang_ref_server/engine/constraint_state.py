"""Follows a sample through its thinking block and then through its constraint."""

from sglang_scheduler.text import StopMatcher, Tokenizer

from .request import Request


class ConstraintState:
    """Says which tokens one sample may choose next, and counts its reasoning tokens.

    The constraint starts only after the thinking block has closed. A request's samples share its
    start state, so each copies that before its first advance. It lives on the engine's thread.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.reasoning_tokens = 0
        self._constraint = request.constraint
        self._owns_constraint = False
        self._ends_late = request.stopping.ends_late_with_constraint
        self._ends_sample = request.stopping.ends_with_constraint and not self._ends_late
        self._is_overdue = False
        self._thinking: StopMatcher | None = None
        if request.reasoning_end is not None:
            assert tokenizer is not None
            self._thinking = StopMatcher((request.reasoning_end,))
            self._decoder = tokenizer.decoder(skip_special_tokens=False)

    @property
    def allowed(self) -> bytes | None:
        return self._constraint.allowed if self._constraint and not self._thinking else None

    @property
    def is_waiting(self) -> bool:
        """There is a constraint, but the thinking block before it is still open."""
        return self._thinking is not None and self._constraint is not None

    @property
    def must_end(self) -> bool:
        return self._constraint is not None and not self._thinking and self._constraint.must_end

    @property
    def is_throttled(self) -> bool:
        return self._constraint is not None and self._constraint.is_throttled

    @property
    def ended(self) -> bool:
        return self._is_overdue if self._constraint is None else self._constraint.ended

    def advance(self, token_id: int) -> str | None:
        """Take the next token. Return the reason if the constraint cannot go on."""
        if self._thinking:
            self.reasoning_tokens += 1
            self._thinking.feed(self._decoder.push(token_id))
            if self._thinking.matched is not None:
                self._thinking = None
            return None
        if self._constraint is None:
            self._is_overdue = self._ends_late and self._owns_constraint
            return None
        if not self._owns_constraint:
            self._constraint, self._owns_constraint = self._constraint.copy(), True
        problem = self._constraint.advance(token_id)
        if not self._ends_sample and self._constraint.ended:
            self._constraint = None
        return problem
