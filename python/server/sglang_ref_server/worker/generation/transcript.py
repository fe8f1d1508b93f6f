"""A sample's output as text, for the protocols whose replies have it."""

from dataclasses import dataclass

from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._detokenizer import Detokenizer, TextOptions

from ...engine.events import Update
from ...engine.request import Request


@dataclass(frozen=True, slots=True, kw_only=True)
class TextFormat:
    """How a caller wants its output's text."""

    skip_special_tokens: bool = True
    keeps_stop: bool = False  # The stop string or stop token that ends a sample stays in its text.
    # Text waits until the longest stop string could not reach back to it, whatever it spells. If
    # stops are kept, it does not wait at all.
    holds_by_length: bool = False
    kept_special_ids: frozenset[int] = frozenset()  # These are never skipped: a parser needs them.


class Transcript:
    """Turns one sample's updates into text, on the event loop.

    What it has returned is never taken back, so it holds back an unfinished character and whatever
    may turn out to be a stop string. Only the engine decides whether that was one.
    """

    def __init__(self, tokenizer: Tokenizer, text_format: TextFormat, request: Request) -> None:
        options = TextOptions(
            skip_special_tokens=text_format.skip_special_tokens,
            spaces_between_special_tokens=False,
            no_stop_trim=True,
            is_constrained=request.constraint is not None,
            kept_special_ids=text_format.kept_special_ids,
        )
        self._detokenizer = Detokenizer(tokenizer, options, request.prompt)
        self._keeps_stop, self._stopping = text_format.keeps_stop, request.stopping
        self._held = ""
        longest = max((len(stop.encode()) for stop in request.stopping.strings), default=1)
        self._by_length = text_format.holds_by_length
        self._lag_bytes = longest - 1 if self._by_length and not self._keeps_stop else 0
        self._shown = 0  # This many of the held characters have been returned already.

    def add(self, update: Update) -> str:
        """Return the text that this update makes safe to show."""
        ids, finish = [token.token_id for token in update.tokens], update.finish
        matched = finish.matched if finish else None
        is_stop_token = ids and (ids[-1] == matched or ids[-1] in self._stopping.token_ids)
        if is_stop_token and not self._keeps_stop and not isinstance(matched, str):
            ids.pop()
        if self._stopping.strings:
            text = "".join([self._hold(self._detokenizer.push((each,))) for each in ids])
        else:
            text = self._detokenizer.push(ids)
        if finish is None and self._by_length:
            shown = self._before_lag(self._held, len(self._held))
            text, self._shown = (text + self._held[:shown])[self._shown :], shown
        if finish is None:
            return text
        tail = self._held + self._detokenizer.finish(finish.reason, None)
        if isinstance(matched, str) and (start := tail.find(matched)) >= 0:
            tail = tail[: start + len(matched) * self._keeps_stop]
        return (text + tail)[self._shown :]

    def _hold(self, piece: str) -> str:
        """Add one token's text, and release all before a stop that is unfinished or ends in it."""
        known, text, stops = len(self._held), self._held + piece, self._stopping.strings
        found = (text.find(stop, max(known - len(stop) + 1, 0)) for stop in stops)
        safe = min((start for start in found if start >= 0), default=len(text))
        safe = self._before_lag(text, safe)
        for start in range(safe):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in stops):
                safe = start
                break
        self._held = text[safe:]
        return text[:safe]

    def _before_lag(self, text: str, end: int) -> int:
        """Return the last place up to `end` that has the whole lag after it, or else 0."""
        if not self._lag_bytes:
            return end
        return min(end, len(text.encode()[: -self._lag_bytes].decode(errors="ignore")))
