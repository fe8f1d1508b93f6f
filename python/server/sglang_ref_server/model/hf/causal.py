"""Any attention-only causal model, on our KV pages.

Spans with equally many tokens run as one left-padded batch, as in transformers' own `generate`, so
each architecture's masks and position schemes apply unchanged.
"""

import inspect
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...config import StartupError
from ...engine.runner import Span
from ..inserts import apply_inserts
from ..lora import Targets, adapter_runs
from ..transfer import upload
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
        self._model, self._decoder = model, model.get_decoder()
        self._device = model.device
        self._hooks = LoraHooks(model, self._decoder)
        self.lora_targets: Targets = self._hooks.targets
        embedding = model.get_input_embeddings()
        self.vocab_size, self.hidden_size = embedding.weight.shape
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        arguments = inspect.signature(self._decoder.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        # Each layer has its keys and its values, indexed by slot.
        self._pools: list[tuple[Tensor, ...]] = []
        self._page_count, self._page_size = 0, 1
        with explained(f"run {type(model).__name__} on a KV cache"), torch.inference_mode():
            cache, one = DynamicCache(), self._ids([[0]])
            output = self._decoder(input_ids=one, use_cache=True, **{self._cache_argument: cache})
            self._output_type = type(output)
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
        """Run the model's own head on a stub decoder, since heads scale or cap in many ways."""
        output = self._output_type(last_hidden_state=hidden[None])
        self._decoder.forward = lambda *_, **__: output
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=self._device)
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits[0]
        finally:
            del self._decoder.forward
        return logits.float()

    def _run(self, spans: Sequence[Span]) -> Tensor:
        count, past, size = len(spans[0].token_ids), max(s.start for s in spans), self._page_size
        width = max(len(span.page_ids) for span in spans)
        table = self._ids([[*span.page_ids, *[0] * (width - len(span.page_ids))] for span in spans])
        starts = self._ids([[span.start] for span in spans])
        places = starts + torch.arange(-past, count, device=self._device)
        seen = places >= 0
        places = places.clamp(min=0)
        slots = table.gather(1, places // size) * size + places % size

        cache = DynamicCache()
        for index, layer in enumerate(self._pools if past else ()):
            # An unwritten slot could hold NaN, which no mask hides.
            padding = ~seen[:, :past, None, None]
            keys, values = (pool[slots[:, :past]].masked_fill_(padding, 0) for pool in layer)
            cache.update(keys.transpose(1, 2), values.transpose(1, 2), index)
        ids = self._ids([span.token_ids for span in spans])
        inputs = {"input_ids": ids}
        if any(span.conditioning.inserts for span in spans):
            vectors = self._model.get_input_embeddings()(ids)
            apply_inserts(vectors.view(-1, self.hidden_size), spans)
            inputs = {"inputs_embeds": vectors}
        with self._hooks.applying(adapter_runs(spans)):
            hidden: Tensor = self._decoder(
                attention_mask=seen.long(),
                position_ids=places[:, past:],
                use_cache=True,
                **inputs | {self._cache_argument: cache},
            )[0]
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
