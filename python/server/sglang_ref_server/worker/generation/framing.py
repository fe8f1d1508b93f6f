"""From a request's updates to the chunks and completes of its stream, whatever the wire."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ...engine.events import Token, Update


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


class Framer:
    """Cuts one request's updates into replies. It keeps each sample's output until its complete."""

    def __init__(self, stream_format: StreamFormat) -> None:
        self._format = stream_format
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
            yield Reply(due, index, due.tokens, len(due.tokens), True, due.vectors, due.tokens)

    def _streamed(self, update: Update) -> Iterator[Reply]:
        form, index, tokens = self._format, update.index, update.tokens
        is_first = index not in self._outputs
        output = self._outputs.setdefault(index, [])
        output += tokens
        if update.vectors:
            self._vectors.setdefault(index, []).extend(update.vectors)
        shown = index if form.numbers_streamed else 0
        count = len(output) if form.counts_so_far else len(tokens)
        if (
            update.finish is None
            or (tokens and form.ending != "withheld")
            or form.always_chunks_last
        ):
            yield Reply(update, shown, tokens, count, is_first, update.vectors)
            is_first = is_first and form.ending == "repeated"
        if update.finish is not None:
            del self._outputs[index]
            carried = output if form.ending == "whole" else tokens
            yield Reply(
                update, shown, carried, count, is_first, self._vectors.pop(index, ()), output
            )
