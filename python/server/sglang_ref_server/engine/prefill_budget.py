"""Shares one step's prompt tokens among the samples that want some."""

from collections.abc import Callable

_LONG_PROMPT_STEPS = 4


class PrefillBudget:
    """Counts down one step's prompt tokens, first come, first served.

    While short prompts wait, the long ones together get only half of the budget. The planner makes
    a new budget for each step.
    """

    def __init__(self, tokens: int, short_ones_wait: Callable[[int], bool]) -> None:
        """`short_ones_wait(n)` says whether a prompt with at most n tokens left may be waiting."""
        self.left = self._tokens = tokens
        self._short_ones_wait = short_ones_wait
        self._left_for_long: int | None = None

    def take(self, wanted: int) -> int:
        granted, longest_short = min(wanted, self.left), _LONG_PROMPT_STEPS * self._tokens
        if wanted > longest_short:
            if self._left_for_long is None:
                is_shared = self._short_ones_wait(longest_short)
                self._left_for_long = max(self._tokens // 2, 1) if is_shared else self._tokens
            granted = min(granted, self._left_for_long)
            self._left_for_long -= granted
        self.left -= granted
        return granted

    def settle(self, granted: int, used: int) -> int:
        """Count what a span really uses, since it cannot always end where its grant does."""
        self.left = max(self.left + granted - used, 0)
        return used

    def take_whole(self, wanted: int) -> int:
        """Grant all the tokens even past the budget, for a runner that cannot split a prompt."""
        self.left = max(self.left - wanted, 0)
        return wanted
