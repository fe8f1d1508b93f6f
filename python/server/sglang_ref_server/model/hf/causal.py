"""Any causal model that keeps its past in transformers' common cache layers.

Spans with equally many tokens run as one left-padded batch, as in transformers' own `generate`, so
each architecture's masks and position schemes apply unchanged.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...engine.runner import Capacity, Span
from ..lora import Targets, adapter_runs
from .cache_layout import CacheLayout
from .decoder import Decoder
from .inputs import decoder_inputs
from .loading import explained
from .lora_hooks import LoraHooks
from .native.substitution import substitute, weight_bytes
from .paged_cache import PagedCache
from .passes import Batching, passes
from .pools import Pools
from .probe import choose_batching
from .routers import RouterHooks

if TYPE_CHECKING:
    from ..ops.native import NativeOps

# Spans that run together gather at most this much recurrent state, unless one alone has more.
_GROUP_STATE_BYTES = 1 << 30


class CausalModel:
    """A transformers model as the runner's `Model`, on the engine's thread.

    What the model keeps for each token is in pages, and its recurrent state is in slots. The
    constructor refuses a model for which that changes the answer. Given `kernels`, it hands the
    model's matrices to them.
    """

    def __init__(self, model: Any, kernels: "NativeOps | None" = None) -> None:
        self._decoder = Decoder(model)
        self._hooks = LoraHooks(model, self._decoder.layers)
        self._router: RouterHooks | None = None
        self.lora_targets: Targets = self._hooks.targets
        self.vocab_size = self._decoder.vocab_size
        with explained(f"run {type(model).__name__} on a cache"), torch.inference_mode():
            layout = CacheLayout(self._decoder)
            fastest = _fastest_batching(model.config.get_text_config(), layout)
            self.batching, check = choose_batching(self._decoder, layout, self._forward, fastest)
            self._decoder.find_plain_head(layout.example_hidden)
        if kernels:
            substitute(model, self._decoder.layers, kernels, check)
        self.weight_bytes = weight_bytes(model)
        self.token_bytes, self.state_bytes = layout.token_bytes, layout.state_bytes
        self._pools = Pools(layout, 0, 1, 0)

    def hook_router(self, flag: str) -> RouterHooks:
        with explained("read the model's routing"):
            self._router = RouterHooks(self._decoder, flag)
        return self._router

    def allocate(self, capacity: Capacity) -> None:
        self._pools = Pools(
            self._pools.layout, capacity.page_count, capacity.page_size, capacity.state_slots
        )

    def allocate_kv(self) -> None:
        self._pools.allocate()

    def free_kv(self) -> None:
        self._pools.free()

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self._pools.copy_pages(copies)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        self._pools.copy_states(copies)

    def read_kv(self, slots: Tensor) -> Tensor:
        return self._pools.read_kv(slots)

    def write_kv(self, slots: Tensor, rows: Tensor) -> None:
        self._pools.write_kv(slots, rows)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        return self._forward(spans, self._pools, self.batching)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden)

    def _forward(self, spans: Sequence[Span], pools: Pools, batching: Batching) -> Tensor:
        hidden: list[list[Tensor]] = [[] for _ in spans]
        for pieces in passes(spans, batching):
            for index, rows in zip(pieces, self._run(list(pieces.values()), pools), strict=True):
                hidden[index].append(rows)
        return torch.cat([rows for each in hidden for rows in each])

    def _run(self, spans: Sequence[Span], pools: Pools) -> Tensor:
        cache = PagedCache(pools, spans, self._decoder.device)
        routing = self._router.following(spans) if self._router else contextlib.nullcontext()
        with self._hooks.applying(adapter_runs(spans)), routing:
            hidden = self._decoder.run(cache, decoder_inputs(self._decoder, spans, cache.places))
        cache.store_states()
        return hidden


def _fastest_batching(config: Any, layout: CacheLayout) -> Batching:
    return Batching(
        most_spans=max(_GROUP_STATE_BYTES // max(layout.state_bytes, 1), 1),
        # From this length on, attention's temperature counts the cache's tokens, padding included.
        pads_below=getattr(config, "floor_scale", None) or sys.maxsize,
    )
