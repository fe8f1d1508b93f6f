"""When and why a sample ends."""

from collections.abc import Sequence

from sglang_scheduler.text import StopMatcher, Tokenizer

from .events import Finish
from .request import Stopping


class StopRules:
    """Finds the stop string or stop token in one sample's output, on the engine's thread.

    If both apply at once, the string outranks the token.
    """

    def __init__(
        self, stopping: Stopping, tokenizer: Tokenizer | None, prompt: Sequence[int] = ()
    ) -> None:
        self._stopping, self._token_ids = stopping, stopping.token_ids
        self._too_early = 0 if stopping.strings_before_min else stopping.min_new_tokens
        self._early_text = self._recent_text = ""
        self._strings: StopMatcher | None = None
        if stopping.strings:
            assert tokenizer is not None, "the worker refuses stop strings without a tokenizer"
            self._strings = StopMatcher(stopping.strings)
            self._longest = max(map(len, stopping.strings))
            skip = not stopping.strings_see_special_tokens
            self._decoder = tokenizer.decoder(skip_special_tokens=skip, after=prompt)

    @property
    def holds_update(self) -> bool:
        """Whether an update must wait, because the text ends in what could start a stop string."""
        strings = self._strings
        return strings is not None and strings.holding and self._stopping.holds_partial_match

    def check(self, token_id: int, *, ends_constraint: bool) -> Finish | None:
        is_stop_token = ends_constraint or token_id in self._token_ids
        if self._strings is not None and (
            self._stopping.strings_see_stop_token or not is_stop_token
        ):
            matched = self._match(self._strings, self._matchable(self._decoder.push(token_id)))
            if matched is not None:
                return Finish("stop", matched)
        return Finish("stop", token_id) if is_stop_token else None

    def _match(self, matcher: StopMatcher, text: str) -> str | None:
        matcher.feed(text)
        if not self._stopping.earliest_string_wins:
            return matcher.matched
        recent = self._recent_text = self._recent_text[-self._longest :] + text
        if matcher.matched is None:
            return None
        found = (each for each in self._stopping.strings if each in recent)
        return min(found, key=lambda each: recent.find(each) + len(each))

    def _matchable(self, text: str) -> str:
        """Withhold text until the minimum length is reached, and return what may be matched.

        A stop string that ends too early does not count. One that only begins too early does.
        """
        if not (self._too_early or self._early_text):
            return text
        searched = len(self._early_text)
        text, self._early_text = self._early_text + text, ""
        if not self._too_early:
            return text
        self._too_early -= 1
        strings = self._stopping.strings
        last_match = max(text.rfind(each, max(searched - len(each) + 1, 0)) for each in strings)
        self._early_text = text[last_match + 1 :][-self._longest :]
        return ""
