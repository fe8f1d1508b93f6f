"""Computes a step's hidden states op by op. `cpu_graphs` and `cuda_graphs` wrap this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...engine.runner import Span
from ..batch import Batch, build_batch, rows_to_read
from ..ops import KvCache
from ..page_tables import PageTables
from .transformer import Transformer

Forward = Callable[[Sequence[Span]], Tensor]


@dataclass(frozen=True, slots=True)
class EagerForward:
    model: Transformer
    cache: KvCache
    rope_table: Tensor  # The table has a row for each position that a sequence can reach.
    page_size: int
    tables: PageTables
    local_rope_table: Tensor | None = None

    def __call__(self, spans: Sequence[Span], chosen: list[Tensor] | None = None) -> Tensor:
        batch = build_batch(spans, self.page_size, self.tables)
        return self.run_batch(replace(batch, read_rows=rows_to_read(spans)), chosen)

    def run_batch(self, batch: Batch, chosen: list[Tensor] | None = None) -> Tensor:
        ropes = self.rope_table, self.local_rope_table
        return self.model.forward(batch, self.cache, ropes, [] if chosen is None else chosen)
