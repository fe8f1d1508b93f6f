"""A transformers cache for one pass, whose tensors live in our pools."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...engine.runner import Span
from ..transfer import upload
from .cache_layout import COMPRESSED, INDEXER_KEYS, Part
from .pools import Pools


class PagedCache(DynamicCache):
    """The cache of spans with equally many tokens, of which all or none start at 0.

    The spans are padded on the left. Each layer stores its new KV and gathers what it attends to
    when its turn comes, so the past is copied at most once, and for one layer at a time.
    """

    def __init__(self, pools: Pools, spans: Sequence[Span], device: torch.device) -> None:
        super().__init__()
        self._pools, self._state_slots = pools, [span.state_slot for span in spans]
        self._past, self._count = max(span.start for span in spans), len(spans[0].token_ids)
        self._spans, self._device = spans, device
        self._starts = upload([[span.start] for span in spans], torch.int64, device)
        # This is each cached and new token's place in its sequence. Padding has negative places.
        # A model that has only state sees no cached token, and its mask must cover none.
        first = -self._past if pools.tokens else 0
        self.places = self._starts + torch.arange(first, self._count, device=device)
        self._first_slot = _first_of_one_run(spans, pools.page_size)
        self.layers = pools.layout.layers(self._past)
        self._keys_after = self._stand_in(self._past + self._count)
        if self._past:
            self._resume()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if Part(layer_idx, "keys") not in self._pools.tokens:
            return key_states, value_states
        layer: Any = self.layers[layer_idx]
        layer.keys = layer.values = self._keys_after
        layer.is_initialized, seen = True, self._past
        if layer.is_sliding:
            layer.cumulative_length += self._count
            seen = min(seen, layer.sliding_window - 1)
        keys = self._extend(Part(layer_idx, "keys"), key_states, seen)
        return keys, self._extend(Part(layer_idx, "values"), value_states, seen)

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        return self._extend(Part(layer_idx, INDEXER_KEYS), indexer_key_states, self._past)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Keep the entry for each group of tokens with the group's last token.

        transformers pads these entries on the right, and makes an unfinished group's anew.
        """
        part = Part(layer_idx, COMPRESSED, name)
        pool = self._pools.tokens[part]
        if self._past:
            ends = torch.arange(0, self._past, group_size, device=pool.device) + group_size
            entries = _gather(pool, self._slots_at(ends.minimum(self._starts) - 1))
            part.write(self.layers, entries)
        entries = super().update_compressed_states(
            states, layer_idx, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        groups = (self.places[:, self._past :] // group_size).clamp(max=entries.shape[1] - 1)
        pool[self._new_slots] = entries.take_along_dim(groups[..., None], 1)
        part.write(self.layers, entries[:, :0].clone())  # The memory is free for the next layer.
        return entries

    def store_states(self) -> None:
        for part, pool in self._pools.states.items():
            for slot, state in zip(self._state_slots, part.read(self.layers), strict=True):
                pool[slot] = state  # torch skips this where a lone span's state changed in place.

    def _extend(self, part: Part, new: Tensor, seen: int) -> Tensor:
        """Store the new tokens' entries, and return them after the last `seen` cached ones."""
        if seen and self._first_slot is not None:
            sequence, first_new = self._pools.sequences[part], self._first_slot + self._past
            sequence.narrow(-2, first_new, self._count).copy_(new)
            return sequence.narrow(-2, first_new - seen, seen + self._count)
        pool = self._pools.tokens[part]
        pool[self._new_slots] = new.movedim(-2, 1)
        return _gather(pool, self._slots[:, self._past - seen :]).movedim(1, -2) if seen else new

    def _resume(self) -> None:
        keys = self._stand_in(self._past)
        for part in self._pools.tokens:
            if part.key is None:
                part.write(self.layers, keys)
        for part, pool in self._pools.states.items():
            rows = [pool[slot] for slot in self._state_slots]
            part.write(self.layers, torch.stack(rows) if len(rows) > 1 else rows[0][None])

    def _stand_in(self, length: int) -> Tensor:
        """Return keys that have only a shape, from which a layer learns its length."""
        return torch.empty(len(self._spans), 1, length, 1, device="meta")

    @cached_property
    def _table(self) -> Tensor:
        width = max(len(span.page_ids) for span in self._spans)
        page_ids = [[*span.page_ids, *[0] * (width - len(span.page_ids))] for span in self._spans]
        return upload(page_ids, torch.int64, self._device)

    @cached_property
    def _slots(self) -> Tensor:
        # Padding repeats the first token. An unwritten slot could hold NaN, which no mask hides.
        return self._slots_at(self.places.clamp(min=0))

    @cached_property
    def _new_slots(self) -> Tensor:
        return self._slots[:, -self._count :]

    def _slots_at(self, places: Tensor) -> Tensor:
        size = self._pools.page_size
        return self._table.gather(1, places // size) * size + places % size


def _first_of_one_run(spans: Sequence[Span], page_size: int) -> int | None:
    """Return the first slot of a lone span whose pages are adjacent, and so need no gathering."""
    pages = list(spans[0].page_ids[: -(-spans[0].end // page_size)])
    if len(spans) == 1 and pages and pages == list(range(pages[0], pages[0] + len(pages))):
        return pages[0] * page_size
    return None


def _gather(pool: Tensor, slots: Tensor) -> Tensor:
    return torch.unflatten(pool.index_select(0, slots.flatten()), 0, slots.shape)
