"""Stop strings for a server that has no tokenizer to match them with."""

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler.text import IncrementalDecoder, StopMatcher, Tokenizer


class ClientStops:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._samples: dict[int, tuple[IncrementalDecoder, StopMatcher]] = {}
        self._cut: set[int] = set()
        self._ended: set[int] = set()

    @property
    def leaves_nothing_to_wait_for(self) -> bool:
        return bool(self._cut) and len(self._ended) == self._request.n

    def apply(self, update: Update) -> Update | None:
        """The update as a server with a tokenizer would have sent it, if at all."""
        if update.index in self._cut:
            return None
        if update.index not in self._samples:
            decoder = self._tokenizer.decoder(skip_special_tokens=False)
            self._samples[update.index] = decoder, StopMatcher(self._request.stop)
        decoder, matcher = self._samples[update.index]
        for count, token_id in enumerate(update.token_ids, 1):
            matcher.feed(decoder.push(token_id))
            if matcher.matched is not None:
                del update.token_ids[count:], update.logprobs[count:]
                update.finish = Finish("stop", matcher.matched)
                self._cut.add(update.index)
                break
        if update.finish is not None:
            self._ended.add(update.index)
        return update
