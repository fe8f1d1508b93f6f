"""The memory behind a transformers model's pages and state slots."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cache_layout import CacheLayout, Part


class Pools:
    """A tensor for each part of the cache: `tokens` by token slot, and `states` by state slot.

    Nothing is written before it is used, so on a CPU an unused slot takes no memory.
    """

    def __init__(self, layout: CacheLayout, page_count: int, page_size: int, slots: int) -> None:
        self.layout, self.page_size = layout, page_size
        self._token_slots, self._state_slots = page_count * page_size, slots
        self.allocate()

    def allocate(self) -> None:
        self.tokens = _rows(self.layout.per_token, self._token_slots)
        self.states = _rows(self.layout.per_sample, self._state_slots)
        # These views show each pool as transformers' cache of one long sequence.
        self.sequences = {part: pool[None].movedim(1, -2) for part, pool in self.tokens.items()}

    def free(self) -> None:
        self.tokens, self.states, self.sequences = {}, {}, {}

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        size = self.page_size
        for source, target in copies:
            for pool in self.tokens.values():
                pool.narrow(0, target * size, size).copy_(pool.narrow(0, source * size, size))

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            for pool in self.states.values():
                pool[target] = pool[source]

    def read_kv(self, slots: Tensor) -> Tensor:
        return torch.cat([pool[slots].flatten(1) for pool in self.tokens.values()], 1)

    def write_kv(self, slots: Tensor, rows: Tensor) -> None:
        pools = self.tokens.values()
        parts = rows.split_with_sizes([pool[0].numel() for pool in pools], dim=1)
        for pool, part in zip(pools, parts, strict=True):
            pool[slots] = part.view(len(slots), *pool.shape[1:])


def _rows(examples: dict[Part, Tensor], count: int) -> dict[Part, Tensor]:
    return {part: example.new_empty(count, *example.shape) for part, example in examples.items()}
