"""Shares a batch's spans between the two Triton attention kernels."""

import torch
from torch import Tensor

from ...batch import Batch
from ..torch_attention import TorchKvCache
from .decode import count_splits, decode
from .prefill import list_tiles, prefill
from .rotate_and_store import rotate_and_store


class TritonAttention:
    """One batch's attention. It plans the kernels' grids once, for all layers.

    Spans of one token go to the split kernel even beside prompts, or a long context would keep one
    program busy while the rest of the GPU waits for it.
    """

    def __init__(self, cache: TorchKvCache, batch: Batch, rope_table: Tensor) -> None:
        shape, pool = cache.shape, cache.pool
        assert pool.is_contiguous() and rope_table.is_contiguous()
        self._pool, self._batch, self._rope_table = pool, batch, rope_table
        spans = len(batch.spans)
        # Graphs capture the first branch, so it may use the batch's shape but not its spans.
        if batch.token_ids.shape[0] == spans:
            self._tiles, self._decodes = None, True
        else:
            self._tiles = list_tiles(batch, pool[0], shape.heads // shape.kv_heads)
            self._decodes = any(len(span.token_ids) == 1 for span in batch.spans)
        self._splits = count_splits(spans, shape.kv_heads, _processors(pool.device))

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        pool = self._pool[layer]
        return rotate_and_store(qkv, pool, self._batch, self._rope_table, qk_norms, eps)

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        queries, pool = queries.contiguous(), self._pool[layer]
        out = torch.empty_like(queries)
        if self._tiles is not None:
            prefill(queries, pool, out, self._batch, self._tiles, window)
        if self._decodes:
            decode(queries, pool, out, self._batch, self._splits, window)
        return out.flatten(1)


def _processors(device: torch.device) -> int:
    if device.type != "cuda":  # The tests run the kernels in Triton's interpreter.
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
