"""Numbers the prefix cache's changes, and keeps enough of them for subscribers to resume."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ...engine.events import CacheChange, Cleared, Removed, Stored
from .. import limits
from ..timeouts import is_set_within

_SNAPSHOT_BLOCKS_PER_BATCH = 1024


@dataclass(frozen=True, slots=True)
class Batch:
    number: int
    timestamp: float
    changes: Sequence[CacheChange]
    # A part of a snapshot has its own index, the number of parts, and the number of blocks.
    snapshot: tuple[int, int, int] | None = None


class CacheFeed:
    """Mirrors the prefix cache on the event loop, so that no subscriber ever waits for a step."""

    def __init__(self) -> None:
        self.next_number = 0
        self.is_closed = False
        self._history: deque[Batch] = deque()
        self._history_changes = 0
        self._blocks: dict[int, Stored] = {}  # Only leaves go, so parents stay before children.
        self._within_snapshots: set[int] = set()
        self._news = asyncio.Event()

    def publish(self, changes: Sequence[CacheChange]) -> None:
        for change in changes:
            if isinstance(change, Stored):
                self._blocks[change.block_hash] = change
            elif isinstance(change, Removed):
                self._blocks.pop(change.block_hash, None)
            else:
                self._blocks.clear()
        self._history.append(Batch(self.next_number, time.time(), changes))
        self.next_number += 1
        self._history_changes += len(changes)
        while self._history_changes > limits.KV_EVENT_HISTORY and len(self._history) > 1:
            self._within_snapshots.discard(self._history[0].number - 1)
            self._history_changes -= len(self._history.popleft().changes)
        self._wake()

    def close(self) -> None:
        self.is_closed = True
        self._wake()

    async def wait(self, timeout_s: float | None) -> None:
        await is_set_within(timeout_s, self._news)

    def can_resume_after(self, number: int) -> bool:
        """Nobody can resume within a snapshot, whose parts borrow real batches' numbers."""
        return number < self.next_number and number not in self._within_snapshots

    def read(self, number: int) -> list[Batch]:
        """Return the batch with this number or, if that is forgotten, a snapshot."""
        if number == self.next_number:
            return []
        if number >= self._history[0].number:
            return [self._history[number - self.next_number]]
        changes: list[CacheChange] = [Cleared(), *self._blocks.values()]
        # With no more parts than the history has batches, all their numbers are new to the reader.
        count = min(-(-len(changes) // _SNAPSHOT_BLOCKS_PER_BATCH), len(self._history))
        size, first, now = -(-len(changes) // count), self.next_number - count, time.time()
        self._within_snapshots.update(range(first, self.next_number - 1))
        return [
            Batch(first + i, now, changes[i * size : (i + 1) * size], (i, count, len(self._blocks)))
            for i in range(count)
        ]

    def _wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()
