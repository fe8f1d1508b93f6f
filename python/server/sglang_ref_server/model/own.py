"""Our own forward pass with its KV pool, on the fastest path that its ops have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.runner import Capacity, Span
from . import device as devices
from . import graphs, probe
from .architecture import Architecture
from .forward import EagerForward, Forward
from .ops import KvShape, Ops
from .replay import Recorder, ReplayedSteps
from .transformer import Transformer
from .weights import Weights


class OwnModel:
    def __init__(self, architecture: Architecture, weights: Weights, ops: Ops) -> None:
        self._architecture, self._ops = architecture, ops
        self._transformer = Transformer(architecture, weights, ops)
        self.vocab_size = architecture.vocab_size
        values = 2 * architecture.layers * architecture.kv_heads * architecture.head_dim
        self.token_bytes = values * ops.dtype.itemsize

    def allocate(self, capacity: Capacity, context_length: int, max_spans: int) -> int:
        """Returns the bytes that captured graphs take."""
        architecture, ops = self._architecture, self._ops
        self._cache = ops.kv_cache(
            KvShape(
                layers=architecture.layers,
                heads=architecture.heads,
                kv_heads=architecture.kv_heads,
                head_dim=architecture.head_dim,
                # With the graphs' spare page.
                page_count=capacity.page_count + isinstance(ops, probe.OptionalKernels),
                page_size=capacity.page_size,
            )
        )
        positions = min(context_length, capacity.tokens)
        rope_table = architecture.rope.table(positions).to(ops.device)
        eager = EagerForward(self._transformer, self._cache, rope_table, capacity.page_size)
        self._forward: Forward = ReplayedSteps(eager, ops) if isinstance(ops, Recorder) else eager
        if not isinstance(ops, probe.OptionalKernels):
            return 0

        def with_graphs() -> Forward:
            capture = graphs.CudaCapture(ops.device)
            return graphs.DecodeGraphs(eager, capture, capacity.page_count, max_spans)

        steps, before = probe.probe_steps(capacity, positions, self.vocab_size), self._reserved()
        with torch.inference_mode(), devices.selected(ops.device):
            self._forward = probe.checked(ops, with_graphs, eager, steps)
        return 0 if self._forward is eager else max(self._reserved() - before, 0)

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self._cache.copy_pages(copies)

    def read_kv(self, slots: Tensor) -> Tensor:
        return self._cache.read(slots)

    def write_kv(self, slots: Tensor, rows: Tensor) -> None:
        self._cache.write(slots, rows)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        self._transformer.prepare_adapters(spans)  # Or a recording would repeat their loading.
        return self._forward(spans)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._transformer.logits(hidden)

    def _reserved(self) -> int:
        device = self._ops.device
        return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
