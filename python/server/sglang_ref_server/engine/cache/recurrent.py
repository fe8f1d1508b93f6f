"""The cache of a model with recurrent state: its pages, and where its states are snapshotted."""

from collections.abc import Sequence

from ..conditioning import Conditioning
from ..runner import Capacity
from .pages import KeyReader, KvPages, PageTable
from .radix import Node
from .slots import StateSlots

# A prompt is snapshotted here and at each doubling. So the first prompt to share a longer prefix
# with it reuses at least half, wherever the two part.
_FIRST_MILESTONE = 128


class RecurrentPages(KvPages):
    """Gives each table a state slot beside its pages, on the engine's thread.

    A table's slot has the state after its computed tokens. A cached prefix can be resumed only
    where its last page has a snapshot. The cached pages past that still show where prompts branch.
    """

    def __init__(
        self, page_count: int, page_size: int, slot_count: int, *, cache_prefixes: bool
    ) -> None:
        super().__init__(page_count, page_size, cache_prefixes=cache_prefixes)
        self.slots = StateSlots(slot_count)
        # The snapshots at these pages lie within an output, and nobody has resumed from them.
        self._passing: set[int] = set()

    def cached_length(self, keys: KeyReader, limit: int) -> int:
        return self._resumable_length(list(self.matches(keys, limit)))

    def attach_prefix(self, table: PageTable, keys: KeyReader, limit: int) -> None:
        nodes = list(self.matches(keys, limit))
        super().attach_prefix(table, keys, self._resumable_length(nodes))
        # Others are likely to branch where this one does, or to score from the same position.
        table.stops = (len(nodes) * self.page_size, limit)
        if table.node and (slot := self.slots.snapshot_at(table.node.page_id)) is not None:
            self.slots.acquire(slot)
            self._passing.discard(table.node.page_id)
            table.state_slot = slot

    def room_end(self, table: PageTable) -> int:
        return 0  # A snapshot or a fork may share the table's slot.

    def has_slot(self, table: PageTable) -> bool:
        return self.slots.can_write(table.state_slot)

    def claim_slot(self, table: PageTable, copies: list[tuple[int, int]]) -> None:
        table.state_slot = self.slots.writable(table.state_slot, copies)

    def cut(self, table: PageTable, count: int, length: int, conditioning: Conditioning) -> int:
        """Shorten a span of `count` tokens, so that it ends where a snapshot is wanted.

        A runner leaves only the state at a span's end, so each snapshot may cost a step.
        """
        if not self._may_publish(table):
            return count
        start, size = table.computed, self.page_size
        milestone = _FIRST_MILESTONE
        while conditioning.last_cut(milestone, size) <= start:
            milestone *= 2
        # A repeat of the prompt computes its last token again, for the logits.
        last = min(start + count, length - 1)
        stops = (stop for stop in (*table.stops, milestone, last) if stop <= last)
        ends = (conditioning.last_cut(stop, size) for stop in stops)
        return min((end - start for end in ends if end > start), default=count)

    def snapshot(self, table: PageTable, *, is_output: bool) -> None:
        """Cache the table's state, if it is at the end of a published page.

        An output keeps only its latest snapshot, which serves a dialogue's next turn and a
        preempted sample.
        """
        if table.computed % self.page_size or not self._may_publish(table):
            return
        assert table.node and table.state_slot is not None
        page_id = table.node.page_id
        if not is_output:
            self._passing.discard(page_id)
        if self.slots.snapshot_at(page_id) is not None or (is_output and self.slots.is_crowded):
            return
        self.slots.add_snapshot(page_id, table.state_slot)
        if is_output:
            if table.passing is not None and table.passing in self._passing:
                self._drop_snapshot(table.passing)
            self._passing.add(page_id)
            table.passing = page_id

    def fork(self, table: PageTable, count: int) -> list[PageTable]:
        assert table.state_slot is not None
        self.slots.acquire(table.state_slot, count)
        forks = super().fork(table, count)
        for fork in forks:
            fork.state_slot = table.state_slot
        return forks

    def release(self, table: PageTable) -> None:
        super().release(table)
        if table.state_slot is not None:
            self.slots.release(table.state_slot)
        table.state_slot = table.passing = None

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._drop_snapshots()

    def flush(self) -> None:
        super().flush()
        self._drop_snapshots()

    def check(self, tables: list[PageTable]) -> None:
        super().check(tables)
        assert all(table.state_slot is not None for table in tables if table.computed)
        used = (table.state_slot for table in tables if table.state_slot is not None)
        self.slots.check(used, (node.page_id for node in self.tree))
        assert all(page_id in self.tree for page_id in self._passing)

    def _evict(self) -> int:
        page_id = super()._evict()
        self._drop_snapshot(page_id)
        return page_id

    def _drop_snapshot(self, page_id: int) -> None:
        self.slots.drop_snapshot(page_id)
        self._passing.discard(page_id)

    def _drop_snapshots(self) -> None:
        self.slots.drop_snapshots()
        self._passing.clear()

    def _resumable_length(self, nodes: Sequence[Node]) -> int:
        pages = len(nodes)
        while pages and self.slots.snapshot_at(nodes[pages - 1].page_id) is None:
            pages -= 1
        return pages * self.page_size


def pages_for(capacity: Capacity, *, cache_prefixes: bool) -> KvPages:
    """Make the bookkeeping that a runner needs. Prefixes are cached only if it can resume them."""
    count, size = capacity.page_count, capacity.page_size
    caches = cache_prefixes and not capacity.whole_prompts
    if capacity.state_slots:
        return RecurrentPages(count, size, capacity.state_slots, cache_prefixes=caches)
    return KvPages(count, size, cache_prefixes=caches and capacity.abilities.resumes_at_pages)
