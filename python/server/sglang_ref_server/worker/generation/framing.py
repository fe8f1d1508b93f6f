"""From a request's updates to the chunks and completes of its stream, whatever the wire."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...engine.events import Token, Update
from ...engine.request import Request
from ..backlog import Streak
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
    # The reply to a `Streak` stands for one chunk a token, with these as `completion_tokens`.
    streak_counts: Sequence[int] = ()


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

    def replies(self, update: Update) -> Iterable[Reply]:
        if update.request.stream_interval is None:
            return self._unstreamed(update)
        return (self._chunk(update),) if update.finish is None else self._ending(update)

    def _chunk(self, update: Update) -> Reply:
        form, index, tokens = self._format, update.index, update.tokens
        if is_first := index not in self._outputs:
            self._outputs[index] = []
        output = self._outputs[index]
        output += tokens
        if update.vectors:
            self._vectors.setdefault(index, []).extend(update.vectors)
        shown = index if form.numbers_streamed else 0
        count = len(output) if form.counts_so_far else len(tokens)
        text = self._text(update) if self._transcribe else ""
        chunk = Reply(update, shown, tokens, count, is_first, update.vectors, None, text)
        if type(update) is Streak:
            so_far = range(count - len(tokens) + 1, count + 1)
            chunk.streak_counts = so_far if form.counts_so_far else (1,) * len(tokens)
        return chunk

    def _unstreamed(self, update: Update) -> Iterator[Reply]:
        self._early[update.index] = update
        while due := self._early.pop(self._next_index, None):
            self._next_index += 1
            index = due.index if self._format.numbers_unstreamed else 0
            tokens, text = due.tokens, self._text(due)
            self._texts.pop(due.index, None)
            yield Reply(due, index, tokens, len(tokens), True, due.vectors, tokens, text)

    def _ending(self, update: Update) -> Iterator[Reply]:
        chunk, form, index = self._chunk(update), self._format, update.index
        output, vectors = self._outputs.pop(index), self._vectors.pop(index, ())
        pieces = self._texts.pop(index)[1] if self._transcribe else ()
        complete = replace(chunk, vectors=vectors, output=output)
        if form.ending == "whole":
            complete.tokens, complete.text = output, "".join(pieces)
        if ((chunk.tokens or chunk.text) and form.ending != "withheld") or form.always_chunks_last:
            yield chunk
            complete.has_prompt_scores &= form.ending == "repeated"
        yield complete

    def _text(self, update: Update) -> str:
        """Return what the update adds to its sample's text."""
        if self._transcribe is None:
            return ""
        if update.index not in self._texts:
            self._texts[update.index] = self._transcribe(update.request), []
        transcript, pieces = self._texts[update.index]
        pieces.append(transcript.add(update))
        return pieces[-1]
