"""Computes a step's hidden states op by op. `cpu_graphs` and `cuda_graphs` wrap this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...engine.runner import Span
from ..batch import Batch, build_batch
from ..ops import KvCache
from .transformer import Transformer

Forward = Callable[[Sequence[Span]], Tensor]


@dataclass(frozen=True, slots=True)
class EagerForward:
    model: Transformer
    cache: KvCache
    rope_table: Tensor  # The table has a row for each position that a sequence can reach.
    page_size: int

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        return self.run_batch(build_batch(spans, self.page_size, self.rope_table.device))

    def run_batch(self, batch: Batch) -> Tensor:
        return self.model.forward(batch, self.cache, self.rope_table)
