"""Who owns each slot of recurrent state: samples, a snapshot, both, or nobody."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

# Samples leave one slot in this many to snapshots, so that a busy engine still caches prefixes.
_SNAPSHOT_SHARE = 4


def slots_for_samples(count: int) -> int:
    return count - count // _SNAPSHOT_SHARE


class StateSlots:
    """Hands out state slots, which are shared until somebody writes, on the engine's thread.

    A fork and a snapshot each only take a share of a slot. A sample that is to change a shared
    state first moves to a copy. A snapshot is known by the cached page at whose end it was taken.
    Every slot is in exactly one state: used by samples, evictable (only a snapshot), or free.
    """

    def __init__(self, count: int) -> None:
        self._count, self._most_used = count, slots_for_samples(count)
        self._users: dict[int, int] = {}
        self._slot_by_page: dict[int, int] = {}
        self._page_by_slot: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # The oldest comes first.
        self._free: list[int] = []
        # Slots from here on were never used. They go last, so their memory stays untouched.
        self._untouched = 0

    @property
    def is_crowded(self) -> bool:
        """Whether a snapshot for each sample would eat into the share of the other snapshots."""
        return 2 * len(self._users) > self._most_used

    def snapshot_at(self, page_id: int) -> int | None:
        return self._slot_by_page.get(page_id)

    def add_snapshot(self, page_id: int, slot: int) -> None:
        self._slot_by_page[page_id], self._page_by_slot[slot] = slot, page_id

    def drop_snapshot(self, page_id: int) -> None:
        if (slot := self._slot_by_page.pop(page_id, None)) is not None:
            del self._page_by_slot[slot]
            if slot not in self._users:
                del self._evictable[slot]
                self._free.append(slot)

    def drop_snapshots(self) -> None:
        for page_id in list(self._slot_by_page):
            self.drop_snapshot(page_id)

    def acquire(self, slot: int, users: int = 1) -> None:
        self._evictable.pop(slot, None)
        self._users[slot] = self._users.get(slot, 0) + users

    def release(self, slot: int) -> None:
        self._users[slot] -= 1
        if self._users[slot] == 0:
            del self._users[slot]
            if slot in self._page_by_slot:
                self._evictable[slot] = None
            else:
                self._free.append(slot)

    def can_write(self, slot: int | None) -> bool:
        """Whether a user of this slot, or of none yet, can have a slot to itself."""
        needs_another = slot is None or self._users[slot] > 1
        return len(self._users) + needs_another <= self._most_used

    def writable(self, slot: int | None, copies: list[tuple[int, int]]) -> int:
        """Trade a share of a slot for a whole one with the same state. Ask `can_write` first."""
        if slot is not None and self._users[slot] == 1:
            if slot in self._page_by_slot and len(self._users) == self._count:
                self.drop_snapshot(self._page_by_slot[slot])  # There is nowhere to move to.
            if slot not in self._page_by_slot:
                return slot
        own = self._allocate()
        if slot is not None:
            copies.append((slot, own))
            self.release(slot)
        return own

    def check(self, used: Iterable[int], cached_pages: Iterable[int]) -> None:
        """Assert that the samples' slots, the snapshots and the free list account for each once."""
        assert Counter(used) == self._users
        assert sorted([*self._users, *self._evictable, *self._free]) == list(range(self._untouched))
        assert self._untouched <= self._count
        assert self._page_by_slot == {slot: page for page, slot in self._slot_by_page.items()}
        assert self._evictable.keys() == self._page_by_slot.keys() - self._users.keys()
        assert self._slot_by_page.keys() <= set(cached_pages)

    def _allocate(self) -> int:
        if not self._free and self._untouched < self._count:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self.drop_snapshot(self._page_by_slot[next(iter(self._evictable))])
        slot = self._free.pop()
        self._users[slot] = 1
        return slot
