"""Stop strings for a server that cannot match them, as when it has no tokenizer."""

from collections.abc import Sequence

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler.errors import UnsupportedError
from sglang_scheduler.text import IncrementalDecoder, StopMatcher, Tokenizer
from sglang_scheduler.types import PromptLogprob


class ClientStops:
    """Ends each sample of one call at its first stop string. The stream's reader owns it.

    The server goes on generating, so whatever it sends for a sample after the match is dropped.
    """

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, protocol: str, prompt: Sequence[int]
    ) -> None:
        """Without a tokenizer, stops are looked for in the text that the updates carry."""
        self._request, self._tokenizer, self._protocol = request, tokenizer, protocol
        self._prompt = prompt
        self._prompt_logprobs: list[PromptLogprob] | None = None
        self._samples: dict[int, tuple[IncrementalDecoder | None, StopMatcher]] = {}
        self._cut: set[int] = set()
        self._ended: set[int] = set()

    @property
    def leaves_nothing_to_wait_for(self) -> bool:
        """Whether every sample has ended here, though the server may still be generating."""
        return bool(self._cut) and len(self._ended) == self._request.n

    def apply(self, update: Update) -> Update | None:
        """Return the update as a server that matches stops would have sent it, if at all."""
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        if update.index in self._cut:
            return None
        if update.index not in self._samples:
            decoder = None
            if self._tokenizer is not None:
                decoder = self._tokenizer.decoder(skip_special_tokens=False, after=self._prompt)
            self._samples[update.index] = decoder, StopMatcher(self._request.stop)
        decoder, matcher = self._samples[update.index]
        if decoder is None:
            matcher.feed(update.text)  # Nothing says which token made which text, so all stay.
        else:
            for count, token_id in enumerate(update.token_ids, 1):
                matcher.feed(decoder.push(token_id))
                if matcher.matched is not None:
                    del update.token_ids[count:], update.logprobs[count:]
                    break
        if matcher.matched is not None:
            update.finish = Finish("stop", matcher.matched)
            self._cut.add(update.index)
        if update.finish is not None:
            self._ended.add(update.index)
            if self._request.prompt_logprobs and self.leaves_nothing_to_wait_for:
                self._add_prompt_logprobs(update, update.finish)
        return update

    def _add_prompt_logprobs(self, last: Update, finish: Finish) -> None:
        """The prompt's logprobs may have come in a dropped update, so the last one takes them."""
        if self._prompt_logprobs is None and finish.reason != "abort":
            raise UnsupportedError(
                f"the server (protocol {self._protocol}) sent nothing for prompt_logprobs "
                "before the client met a stop string"
            )
        last.prompt_logprobs = self._prompt_logprobs
