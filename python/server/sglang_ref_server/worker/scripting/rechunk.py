"""Cuts a request's updates into the chunks, and the order, that a rule asks for."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...engine.events import Update


def split(update: Update, count: int) -> tuple[Update, Update]:
    """The first part has `count` tokens, and all that is not a token or the finish."""
    head = replace(update, tokens=update.tokens[:count], finish=None)
    return head, replace(update, tokens=update.tokens[count:], prompt_scores=(), vectors=())


class Chunker:
    """Regroups one sample's tokens into chunks of the given sizes, and then of one token."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = itertools.chain(sizes, itertools.repeat(1))
        self._size = next(self._sizes)
        self._buffered: Update | None = None

    def feed(self, update: Update) -> Iterator[Update]:
        if before := self._buffered:
            tokens, vectors = before.tokens + update.tokens, before.vectors + update.vectors
            update = replace(
                update, tokens=tokens, vectors=vectors, prompt_scores=before.prompt_scores
            )
        # The last chunk goes with the finish.
        while len(update.tokens) >= self._size + (update.finish is not None):
            head, update = split(update, self._size)
            self._size = next(self._sizes)
            yield head
        self._buffered = update
        if update.finish is not None:
            yield update


class Interleaver:
    """Lets the samples' updates out in the given turns, and afterwards as they come."""

    def __init__(self, turns: Sequence[int], samples: int) -> None:
        self._turns = deque(index for index in turns if index < samples)
        self._buffered: defaultdict[int, deque[Update]] = defaultdict(deque)
        self._finished: set[int] = set()

    def feed(self, update: Update) -> Iterator[Update]:
        self._buffered[update.index].append(update)
        while self._turns and (self._turns[0] in self._finished or self._buffered[self._turns[0]]):
            if (index := self._turns.popleft()) not in self._finished:
                yield (due := self._buffered[index].popleft())
                if due.finish is not None:
                    self._finished.add(index)
        if not self._turns:
            buffered, self._buffered = self._buffered, defaultdict(deque)
            for index in sorted(buffered):
                yield from buffered[index]
