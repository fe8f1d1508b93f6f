"""One sample's text as it grows: whole characters, without whatever stops it."""

from collections import deque
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from sglang_scheduler.text._decoding import IncrementalDecoder
from sglang_scheduler.text._stops import StopMatcher
from sglang_scheduler.text._tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """The part of a request that shapes its text. The names and defaults are SGLang's."""

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    ignore_eos: bool = False
    is_constrained: bool = False
    kept_special_ids: Set[int] = frozenset()
    """These special tokens count as ordinary text, so that a `ChatParser` gets to see them."""


class Detokenizer:
    """Turns one sample's tokens into text as they come. One thread uses it at a time.

    Text that it has returned is never taken back, and the whole does not depend on how the
    tokens were split among calls to `push`. It is what the tokens add to the text of `prompt`.
    """

    def __init__(
        self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int] = ()
    ) -> None:
        specials = tokenizer.special_token_ids - options.kept_special_ids
        skipped = specials if options.skip_special_tokens else ()
        self._decoder = IncrementalDecoder(tokenizer.token_bytes, skipped, after=prompt)
        self._raw_decoder = tokenizer.decoder(skip_special_tokens=False, after=prompt)
        # A text's first word has no space before it, unless a constraint has counted that space.
        is_first = prompt and not options.is_constrained and all(i in skipped for i in prompt)
        self._padding = tokenizer._spelling.padding.decode() if is_first else ""
        self._trimmer = StopTrimmer(options.stop, options.no_stop_trim) if options.stop else None
        spaced = options.spaces_between_special_tokens and not options.skip_special_tokens
        self._spaced_ids = specials if spaced else frozenset()
        self._previous_id = prompt[-1] if prompt else None
        # A stop token is streamed before the message that names it, so likely ones have to wait.
        # Any other "matched" token ended a grammar, and belongs to the text.
        self._likely_stop_ids: frozenset[int | None] = frozenset()
        # A constraint ends in EOS whatever `ignore_eos` says.
        if (options.is_constrained or not options.ignore_eos) and not options.no_stop_trim:
            self._likely_stop_ids = tokenizer.special_token_ids.union(
                options.stop_token_ids, [tokenizer.eos_token_id]
            )
        self._waiting_id: int | None = None

    def push(self, token_ids: Iterable[int]) -> str:
        """Return the text that is now safe to show."""
        text = ""
        for token_id in token_ids:
            if self._waiting_id is not None:
                text += self._show(self._waiting_id)
                self._waiting_id = None
            if token_id in self._likely_stop_ids:
                self._waiting_id = token_id
            else:
                text += self._show(token_id)
        return self._unpadded(text) if self._padding else text

    def finish(self, reason: str, matched_stop: int | str | None) -> str:
        """End the sample, and return the text that had to wait but turned out to be no stop."""
        text, last = "", self._waiting_id
        if last is not None and not (reason == "stop" and matched_stop in (last, None)):
            text = self._show(last)
        tail = self._decoder.flush()
        if self._trimmer is not None:
            tail = self._trimmer.push(self._raw_decoder.flush(), tail) + self._trimmer.flush()
        return self._unpadded(text + tail)

    def _unpadded(self, text: str) -> str:
        if text:
            text, self._padding = text.removeprefix(self._padding), ""
        return text

    def _show(self, token_id: int) -> str:
        text = self._decoder.push(token_id)
        if token_id in self._spaced_ids and self._previous_id in self._spaced_ids:
            text = " " + text
        self._previous_id = token_id
        if self._trimmer is None:
            return text
        return self._trimmer.push(self._raw_decoder.push(token_id), text)


class StopTrimmer:
    """Cuts one sample's text at its first stop string. One thread uses it at a time.

    Servers look for stops in the raw text, where special tokens are kept. To agree with them, this
    matches on the raw text too, and releases the shown text of whatever the matcher lets through.
    """

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._matcher = StopMatcher(stops)
        self._keeps_stop = keeps_stop
        self._waiting: deque[tuple[str, str]] = deque()  # A pair is a piece's raw and shown text.
        self._cleared = 0  # The matcher has let through this many raw characters of `_waiting`.

    def push(self, raw: str, shown: str) -> str:
        """Take the next piece in both its forms, and return the text that is now safe to show."""
        if self._matcher.matched is not None or not (raw or shown):
            return ""
        self._waiting.append((raw, shown))
        self._cleared += len(self._matcher.feed(raw))
        if self._keeps_stop and (stop := self._matcher.matched) is not None:
            self._cleared = "".join(raw for raw, _ in self._waiting).index(stop) + len(stop)
        return self._release()

    def flush(self) -> str:
        """Return the ending that could have become a stop string, once no more text will come."""
        self._cleared += len(self._matcher.flush())
        return self._release()

    def _release(self) -> str:
        text = ""
        while self._waiting:
            raw, shown = self._waiting[0]
            if len(raw) > self._cleared:
                if raw == shown:  # Otherwise it is a special token, which shows whole or not.
                    text += shown[: self._cleared]
                    self._waiting[0] = (raw[self._cleared :],) * 2
                    self._cleared = 0
                break
            self._waiting.popleft()
            self._cleared -= len(raw)
            text += shown
        return text
