"""From a request's updates to the chunks and completes of its stream, whatever the wire."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ...engine.events import Token, Update
from ...engine.request import Request
from .transcript import Transcript


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamFormat:
    """How a protocol spreads a sample over its chunks and its complete."""

    # A streamed complete carries the whole sample; or the last step, again or for the first time.
    ending: Literal["whole", "repeated", "withheld"] = "whole"
    counts_so_far: bool = True  # Otherwise each message counts only its own tokens.
    always_chunks_last: bool = False  # A chunk precedes each streamed complete, even if empty.
    numbers_unstreamed: bool = True  # Otherwise all unstreamed samples have index 0.
    numbers_streamed: bool = True


@dataclass(slots=True)
class Reply:
    """The content of one chunk or one complete."""

    update: Update
    index: int
    tokens: Sequence[Token]
    completion_tokens: int
    has_prompt_scores: bool
    vectors: "Sequence[array[float]]"
    output: Sequence[Token] | None = None  # Only a complete has the whole sample.
    text: str = ""  # This is what `tokens` add to the sample's text, if that was asked for.


def sample_id(request: Request, index: int) -> str:
    """Return the id under which a sample is reported, and a session keeps it."""
    return request.request_id if request.n == 1 else f"{request.request_id}_{index}"


class Framer:
    """Cuts one request's updates into replies. It keeps each sample's output until its complete."""

    def __init__(
        self, stream_format: StreamFormat, transcribe: Callable[[Request], Transcript] | None = None
    ) -> None:
        self._format, self._transcribe = stream_format, transcribe
        self._texts: dict[int, tuple[Transcript, list[str]]] = {}
        self._outputs: dict[int, list[Token]] = {}
        self._vectors: dict[int, list[array[float]]] = {}
        # Gateways number unstreamed samples by arrival, so those go out in index order.
        self._early: dict[int, Update] = {}
        self._next_index = 0

    def replies(self, update: Update) -> Iterator[Reply]:
        is_streamed = update.request.stream_interval is not None
        return self._streamed(update) if is_streamed else self._unstreamed(update)

    def _unstreamed(self, update: Update) -> Iterator[Reply]:
        self._early[update.index] = update
        while due := self._early.pop(self._next_index, None):
            self._next_index += 1
            index = due.index if self._format.numbers_unstreamed else 0
            tokens, text = due.tokens, self._text(due)[-1]
            yield Reply(due, index, tokens, len(tokens), True, due.vectors, tokens, text)

    def _streamed(self, update: Update) -> Iterator[Reply]:
        form, index, tokens = self._format, update.index, update.tokens
        is_first = index not in self._outputs
        output = self._outputs.setdefault(index, [])
        output += tokens
        if update.vectors:
            self._vectors.setdefault(index, []).extend(update.vectors)
        shown = index if form.numbers_streamed else 0
        count = len(output) if form.counts_so_far else len(tokens)
        texts = self._text(update)
        if (
            update.finish is None
            or ((tokens or texts[-1]) and form.ending != "withheld")
            or form.always_chunks_last
        ):
            yield Reply(update, shown, tokens, count, is_first, update.vectors, None, texts[-1])
            is_first = is_first and form.ending == "repeated"
        if update.finish is not None:
            del self._outputs[index]
            is_whole, vectors = form.ending == "whole", self._vectors.pop(index, ())
            carried, text = (output, "".join(texts)) if is_whole else (tokens, texts[-1])
            yield Reply(update, shown, carried, count, is_first, vectors, output, text)

    def _text(self, update: Update) -> Sequence[str]:
        """Return the sample's text so far, in pieces of which the last is this update's."""
        if self._transcribe is None:
            return ("",)
        if update.index not in self._texts:
            self._texts[update.index] = self._transcribe(update.request), []
        transcript, pieces = self._texts[update.index]
        pieces.append(transcript.add(update))
        if update.finish is not None:
            del self._texts[update.index]
        return pieces
