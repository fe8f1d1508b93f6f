"""Any attention-only causal model, on our KV pages.

Spans with equally many tokens run as one left-padded batch, as in transformers' own `generate`, so
each architecture's masks and position schemes apply unchanged.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...config import StartupError
from ...engine.runner import Span
from ..lora import Targets, adapter_runs
from ..transfer import upload
from .decoder import Decoder
from .inputs import decoder_inputs
from .loading import explained
from .lora_hooks import LoraHooks

# Spans that run together gather at most this many padded tokens, unless one alone has more.
_GROUP_TOKENS = 8192
_SELF_TEST_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.25}


class CausalModel:
    """A transformers model as the runner's `Model`, on the engine's thread.

    For each pass it gathers the spans' KV from its pools into a fresh transformers cache, and
    afterwards stores the new KV back. The constructor refuses a model for which that changes the
    answer.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._decoder = model, Decoder(model)
        self._device = model.device
        self._hooks = LoraHooks(model, self._decoder.layers)
        self.lora_targets: Targets = self._hooks.targets
        self.vocab_size = self._decoder.vocab_size
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        # Each layer has its keys and its values, indexed by slot.
        self._pools: list[tuple[Tensor, ...]] = []
        self._page_count, self._page_size = 0, 1
        with explained(f"run {type(model).__name__} on a KV cache"), torch.inference_mode():
            cache = DynamicCache()
            self._decoder.run(cache, {"input_ids": self._ids([[0]])})
            self._examples = [(each.keys[0, :, 0], each.values[0, :, 0]) for each in _layers(cache)]
            self._self_test()
        self.token_bytes = sum(half.nbytes for layer in self._examples for half in layer)

    def allocate(self, page_count: int, page_size: int) -> None:
        self._page_count, self._page_size = page_count, page_size
        self.allocate_kv()

    def allocate_kv(self) -> None:
        slots = self._page_count * self._page_size
        self._pools = [
            tuple(half.new_empty(slots, *half.shape) for half in layer) for layer in self._examples
        ]

    def free_kv(self) -> None:
        self._pools = []

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            for pool in (pool for layer in self._pools for pool in layer):
                pages = pool.view(len(pool) // self._page_size, -1)
                pages[target] = pages[source]

    def read_kv(self, slots: Tensor) -> Tensor:
        return torch.cat([pool[slots].flatten(1) for layer in self._pools for pool in layer], 1)

    def write_kv(self, slots: Tensor, rows: Tensor) -> None:
        pools = [pool for layer in self._pools for pool in layer]
        parts = rows.split_with_sizes([pool[0].numel() for pool in pools], dim=1)
        for pool, part in zip(pools, parts, strict=True):
            pool[slots] = part.view(len(slots), *pool.shape[1:])

    def forward(self, spans: Sequence[Span]) -> Tensor:
        hidden: dict[int, Tensor] = {}
        for group in _groups(spans):
            hidden.update(zip(group, self._run([spans[index] for index in group]), strict=True))
        return torch.cat([hidden[index] for index in range(len(spans))])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden)

    def _run(self, spans: Sequence[Span]) -> Tensor:
        count, past, size = len(spans[0].token_ids), max(s.start for s in spans), self._page_size
        width = max(len(span.page_ids) for span in spans)
        table = self._ids([[*span.page_ids, *[0] * (width - len(span.page_ids))] for span in spans])
        starts = self._ids([[span.start] for span in spans])
        places = starts + torch.arange(-past, count, device=self._device)
        seen, known = places >= 0, places.clamp(min=0)
        slots = table.gather(1, known // size) * size + known % size

        cache = DynamicCache()
        for index, layer in enumerate(self._pools if past else ()):
            # An unwritten slot could hold NaN, which no mask hides.
            padding = ~seen[:, :past, None, None]
            keys, values = (pool[slots[:, :past]].masked_fill_(padding, 0) for pool in layer)
            cache.update(keys.transpose(1, 2), values.transpose(1, 2), index)
        with self._hooks.applying(adapter_runs(spans)):
            hidden = self._decoder.run(cache, decoder_inputs(self._decoder, spans, places))
        for (keys, values), computed in zip(self._pools, _layers(cache), strict=True):
            keys[slots[:, past:]] = computed.keys[:, :, past:].transpose(1, 2)
            values[slots[:, past:]] = computed.values[:, :, past:].transpose(1, 2)
        return hidden

    def _self_test(self) -> None:
        """Refuse a model that keeps more than KV. It answers differently when run in pieces."""
        ids = random.Random(0).choices(range(min(self.vocab_size, 200)), k=6)
        whole = self._model(input_ids=self._ids([ids]), use_cache=False).logits[0].float()
        self.allocate(2, len(ids))
        self.forward([Span(ids[:4], 0, [0], []), Span(ids[:1], 0, [1], [])])
        pieces = self.forward([Span(ids[4:], 4, [0], []), Span(ids[1:3], 1, [1], [])])
        expected = whole[[4, 5, 1, 2]]
        distance = (self.logits(pieces) - expected).norm() / expected.norm()
        if distance > _SELF_TEST_TOLERANCE[pieces.dtype]:
            raise StartupError(
                f"{type(self._model).__name__} answers differently from a KV cache; "
                "only attention-only causal models are served"
            )

    def _ids(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return upload(rows, torch.int64, self._device)


def _layers(cache: DynamicCache) -> Sequence[Any]:
    return cache.layers


def _groups(spans: Sequence[Span]) -> list[list[int]]:
    by_count: dict[int, list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(spans)), key=lambda index: spans[index].end):
        groups = by_count[len(spans[index].token_ids)]
        if not groups or (len(groups[-1]) + 1) * spans[index].end > _GROUP_TOKENS:
            groups.append([])
        groups[-1].append(index)
    return [sorted(group) for groups in by_count.values() for group in groups]
