"""From a request's updates to the chunks and completes of its stream, whatever the wire."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ...engine.events import Token, Update


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamFormat:
    # A streamed complete holds the whole sample; or the last step, again or for the first time.
    ending: Literal["whole", "repeated", "withheld"] = "whole"
    counts_so_far: bool = True  # Or each message counts only its own tokens.
    numbers_unstreamed: bool = True  # Or all those samples have index 0.


@dataclass(slots=True)
class Reply:
    update: Update
    index: int
    tokens: Sequence[Token]
    completion_tokens: int
    has_prompt_scores: bool
    vectors: "Sequence[array[float]]"
    output: Sequence[Token] | None = None  # The whole sample. Only a complete has it.


class Replies:
    def __init__(self, habits: StreamFormat) -> None:
        self._habits = habits
        self._outputs: dict[int, list[Token]] = {}
        self._vectors: dict[int, list[array[float]]] = {}
        # Gateways number unstreamed samples by arrival, so those go out in index order.
        self._early: dict[int, Update] = {}
        self._next_index = 0

    def of(self, update: Update) -> Iterator[Reply]:
        is_streamed = update.request.stream_interval is not None
        return self._streamed(update) if is_streamed else self._unstreamed(update)

    def _unstreamed(self, update: Update) -> Iterator[Reply]:
        self._early[update.index] = update
        while due := self._early.pop(self._next_index, None):
            self._next_index += 1
            index = due.index if self._habits.numbers_unstreamed else 0
            yield Reply(due, index, due.tokens, len(due.tokens), True, due.vectors, due.tokens)

    def _streamed(self, update: Update) -> Iterator[Reply]:
        habits, index, tokens = self._habits, update.index, update.tokens
        is_first = index not in self._outputs
        output = self._outputs.setdefault(index, [])
        output += tokens
        if update.vectors:
            self._vectors.setdefault(index, []).extend(update.vectors)
        count = len(output) if habits.counts_so_far else len(tokens)
        if update.finish is None or (tokens and habits.ending != "withheld"):
            yield Reply(update, index, tokens, count, is_first, update.vectors)
            is_first = is_first and habits.ending == "repeated"
        if update.finish is not None:
            del self._outputs[index]
            held = output if habits.ending == "whole" else tokens
            yield Reply(update, index, held, count, is_first, self._vectors.pop(index, ()), output)
