"""When and why a sample ends."""

from collections.abc import Sequence

from sglang_scheduler.text import StopMatcher, Tokenizer

from .events import Finish
from .request import Stopping


class StopRules:
    """Follows one sample's output token by token, on the engine's thread, and says when it ends.

    If several rules apply at once, a stop string outranks a stop token, which outranks the length
    limit.
    """

    def __init__(
        self,
        stopping: Stopping,
        token_limit: int,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int] = (),
    ) -> None:
        self._stopping, self._token_ids = stopping, stopping.token_ids
        self._too_early = 0 if stopping.strings_before_min else stopping.min_new_tokens
        self._early_text = ""
        self._tokens_left = token_limit
        self._strings: StopMatcher | None = None
        if stopping.strings:
            assert tokenizer is not None, "the worker refuses stop strings without a tokenizer"
            self._strings = StopMatcher(stopping.strings)
            skip = not stopping.strings_see_special_tokens
            self._decoder = tokenizer.decoder(skip_special_tokens=skip, after=prompt)

    @property
    def has_partial_match(self) -> bool:
        """Whether the text ends in what could be the start of a stop string."""
        return self._strings is not None and self._strings.holding

    def check(self, token_id: int, *, ends_constraint: bool) -> Finish | None:
        self._tokens_left -= 1
        if self._strings is not None:
            self._strings.feed(self._matchable(self._decoder.push(token_id)))
            if self._strings.matched is not None:
                return Finish("stop", self._strings.matched)
        if ends_constraint or token_id in self._token_ids:
            return Finish("stop", token_id)
        return Finish("length") if self._tokens_left == 0 else None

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
        self._early_text = text[last_match + 1 :][-max(map(len, strings)) :]
        return ""
