"""Times and counts one request, for its line in the log and for the metrics."""

import logging
import time
from typing import Protocol

from ...engine.events import Update
from ...engine.request import Request
from ..errors import quote

_log = logging.getLogger(__name__)


class Observer(Protocol):
    def first_token(self, seconds: float) -> None: ...

    def later_tokens(self, count: int, seconds: float) -> None:
        """One sample got `count` more tokens in this time."""

    def request_ended(self, outcome: str, seconds: float) -> None: ...


class RequestLog:
    """Follows one request's events on the event loop, and writes one line when it ends."""

    def __init__(self, observer: Observer | None, *, log_timings: bool) -> None:
        self._observer, self._log_timings = observer, log_timings
        self._arrived_at = time.perf_counter()
        self._started_at: float | None = None
        self._latest: dict[int, float] = {}  # Each sample's index gives its last update's time.
        self._reasons: set[str] = set()
        self._cached_tokens = self._output_tokens = 0

    def started(self, request: Request) -> None:
        self._started_at = time.perf_counter()
        if self._observer and request.generates and request.stopping.max_new_tokens != 0:
            self._observer.first_token(self._started_at - self._arrived_at)

    def updated(self, update: Update) -> None:
        self._cached_tokens = update.cached_tokens
        if update.finish is not None:
            self._reasons.add(update.finish.reason)
        self.gained(update.index, len(update.tokens))

    def gained(self, index: int, tokens: int) -> None:
        self._output_tokens += tokens
        if self._observer and self._started_at is not None:
            count = tokens - (index not in self._latest)
            since, now = self._latest.get(index, self._started_at), time.perf_counter()
            self._latest[index] = now
            if count > 0:
                self._observer.later_tokens(count, now - since)

    def ended(self, request: Request, outcome: str | None) -> None:
        """Without an outcome, the gravest of the samples' finish reasons is logged."""
        outcome = outcome or min(self._reasons, key=("abort", "length", "stop").index)
        seconds = time.perf_counter() - self._arrived_at
        if self._observer:
            self._observer.request_ended(outcome, seconds)
        line = (
            f"finished {quote(request.request_id)} outcome={outcome} n={request.n} "
            f"prompt_tokens={len(request.prompt)} cached_tokens={self._cached_tokens} "
            f"output_tokens={self._output_tokens} seconds={seconds:.3f}"
        )
        if self._log_timings and self._started_at is not None:
            line += f" first_token_seconds={self._started_at - self._arrived_at:.3f}"
            line += f" tokens_per_second={self._output_tokens / seconds:.1f}"
        _log.info("%s", line)
