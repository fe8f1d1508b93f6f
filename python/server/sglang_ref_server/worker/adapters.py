"""The LoRA adapters that requests can name."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from ..backend import InputError
from ..engine.conditioning import Adapter


@dataclass(frozen=True, slots=True, kw_only=True)
class Slot:
    lora_id: str
    path: str
    pinned: bool
    adapter: Adapter


class Adapters:
    """The loaded adapters, by id or name. It belongs to the event loop.

    When every slot is taken, the unpinned adapter that was used longest ago makes room.
    """

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self._slots: dict[str, Slot] = {}
        self._by_use: OrderedDict[str, None] = OrderedDict()

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def __len__(self) -> int:
        return len(self._slots)

    def find(self, id_or_name: str) -> Slot | None:
        named = (slot for slot in self if slot.adapter.name == id_or_name)
        return self._slots.get(id_or_name) or next(named, None)

    def use(self, id_or_name: str) -> Adapter | None:
        if (slot := self.find(id_or_name)) is None:
            return None
        self._by_use.move_to_end(slot.lora_id)
        return slot.adapter

    def add(self, slot: Slot) -> None:
        for label in (slot.lora_id, slot.adapter.name):
            if self.find(label):
                raise InputError(f"an adapter called {label[:80]!r} is loaded already")
        if len(self) == self.slot_count:
            spare = next((each for each in self._by_use if not self._slots[each].pinned), None)
            if spare is None:
                raise InputError(f"all {self.slot_count} slots are pinned; see --max-loaded-loras")
            self.remove(spare)
        self._slots[slot.lora_id], self._by_use[slot.lora_id] = slot, None

    def remove(self, lora_id: str) -> None:
        del self._slots[lora_id], self._by_use[lora_id]
