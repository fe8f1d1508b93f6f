"""One sample's text as it grows: whole characters, without whatever stops it."""

from collections import deque
from collections.abc import Iterable, Set

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish
from sglang_scheduler.text import IncrementalDecoder, StopMatcher, Tokenizer


class SampleText:
    """The result does not depend on how the tokens were split into messages."""

    def __init__(self, tokenizer: Tokenizer, request: Request, shown: Set[int]) -> None:
        """The special tokens in `shown` are kept as they are, for whoever reads the text next."""
        specials = tokenizer.special_token_ids - shown
        skipped = specials if request.skip_special_tokens else ()
        self._decoder = IncrementalDecoder(tokenizer.token_bytes, skipped)
        self._filter = _StopFilter(tokenizer, request) if request.stop else None
        spaced = request.spaces_between_special_tokens and not request.skip_special_tokens
        self._spaced_ids = specials if spaced else frozenset()
        self._previous_id: int | None = None
        # A stop token is streamed before the message that names it, so likely ones have to wait.
        # Any other "matched" token ended a grammar, and belongs to the text.
        self._suspects: frozenset[int | None] = frozenset()
        if not request.no_stop_trim and (request.is_constrained or not request.ignore_eos):
            self._suspects = tokenizer.special_token_ids.union(
                request.stop_token_ids, [tokenizer.eos_token_id]
            )
        self._waiting_id: int | None = None

    def push(self, token_ids: Iterable[int]) -> str:
        """Return the text that is now safe to show."""
        pieces = []
        for token_id in token_ids:
            if self._waiting_id is not None:
                pieces.append(self._show(self._waiting_id))
                self._waiting_id = None
            if token_id in self._suspects:
                self._waiting_id = token_id
            else:
                pieces.append(self._show(token_id))
        return "".join(pieces)

    def finish(self, finish: Finish) -> str:
        """Return what was held back and turned out to be no stop."""
        text, last = "", self._waiting_id
        if last is not None and (finish.reason, finish.matched_stop) not in (
            ("stop", last),
            ("stop", None),
        ):
            text = self._show(last)
        tail = self._decoder.flush()
        return text + (self._filter.flush(tail) if self._filter else tail)

    def _show(self, token_id: int) -> str:
        text = self._decoder.push(token_id)
        if token_id in self._spaced_ids and self._previous_id in self._spaced_ids:
            text = " " + text
        self._previous_id = token_id
        return self._filter.push(token_id, text) if self._filter else text


class _StopFilter:
    """Cuts the shown text at a stop string.

    Servers look for stops in the raw text, where special tokens are kept. To agree with them, this
    matches on the raw text too, and releases the shown text of whatever the matcher lets through.
    """

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._raw_decoder = tokenizer.decoder(skip_special_tokens=False)
        self._matcher = StopMatcher(request.stop)
        self._keep_stop = request.no_stop_trim
        self._held: deque[tuple[str, str]] = deque()  # Each token's raw and shown text.
        self._cleared = 0  # Raw characters of `_held` that the matcher has let through.

    def push(self, token_id: int, shown: str) -> str:
        return self._feed(self._raw_decoder.push(token_id), shown)

    def flush(self, shown: str) -> str:
        text = self._feed(self._raw_decoder.flush(), shown)
        self._cleared += len(self._matcher.flush())
        return text + self._release()

    def _feed(self, raw: str, shown: str) -> str:
        if self._matcher.matched is not None or not (raw or shown):
            return ""
        self._held.append((raw, shown))
        self._cleared += len(self._matcher.feed(raw))
        if self._keep_stop and (stop := self._matcher.matched) is not None:
            self._cleared = "".join(raw for raw, _ in self._held).index(stop) + len(stop)
        return self._release()

    def _release(self) -> str:
        text = ""
        while self._held:
            raw, shown = self._held[0]
            if len(raw) > self._cleared:
                if raw == shown:  # Otherwise it is a special token, which shows whole or not.
                    text += shown[: self._cleared]
                    self._held[0] = (raw[self._cleared :],) * 2
                    self._cleared = 0
                break
            self._held.popleft()
            self._cleared -= len(raw)
            text += shown
        return text
