"""Tells a broken device from a bad request or a shortage of memory."""

import logging
import time
from collections.abc import Sequence

from ..memory import is_shortage, require_room
from .request import Sampling
from .runner import Pick, Runner, Span, StepPlan

_log = logging.getLogger(__name__)
_MOST_TOKENS = 8  # Some encoders cannot read fewer.
_FATAL_FAILURES = 3
_INTERVAL_S = 1.0


class BrokenDeviceError(Exception):
    """Even a trivial step keeps failing, so the engine ends."""


class DeviceProbe:
    """Runs a trivial step, with nothing of any caller's in it, after a step has failed.

    It belongs to the engine's thread. The trivial step writes to the last page and the state slot
    of a span that failed, which nobody shares, and which stay unused until the next plan.
    """

    def __init__(self, runner: Runner, max_length: int) -> None:
        self._runner = runner
        self._tokens = [0] * min(_MOST_TOKENS, runner.capacity.page_size, max_length)
        self._page_id = self._failures = 0
        self._state_slot: int | None = None
        self._due_at = 0.0

    @property
    def due_in_s(self) -> float | None:
        """Tell when an idle engine is to call `repeat`. None means that nothing is in doubt."""
        return max(self._due_at - time.monotonic(), 0) if self._failures else None

    def after_step(self, failed: Sequence[Span]) -> None:
        if failed:
            self._page_id, self._state_slot = failed[0].page_ids[-1], failed[0].state_slot
            self.repeat()
        else:
            self._failures = 0

    def repeat(self) -> None:
        """Raises `BrokenDeviceError` after a few failures in a row."""
        pick = Pick(position=len(self._tokens) - 1, sampling=Sampling(temperature=0), logprobs=None)
        span = Span(self._tokens, 0, [self._page_id], [pick], state_slot=self._state_slot)
        try:
            self._runner.run(StepPlan([span], []))
        except Exception as error:
            if not is_shortage(error) and _has_room():
                self._failures += 1
                self._due_at = time.monotonic() + _INTERVAL_S
                if self._failures == _FATAL_FAILURES:
                    raise BrokenDeviceError(f"even a trivial step fails: {error!r}") from error
                _log.error("a trivial step failed too, so the device may be broken")
                return
        self._failures = 0


def _has_room() -> bool:
    """Libraries that are short of memory fail in more ways than `is_shortage` knows."""
    try:
        require_room(0)
    except MemoryError:
        return False
    return True
