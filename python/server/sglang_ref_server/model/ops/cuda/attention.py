"""Chooses the Triton attention kernel for a batch."""

from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ..torch_attention import TorchKvCache
from .decode import count_splits, decode
from .prefill import list_tiles, prefill
from .rotate_and_store import rotate_and_store


class TritonAttention:
    """One batch's attention. It picks the kernel and plans its grid once, for all layers."""

    def __init__(self, cache: TorchKvCache, batch: Batch, rope_table: Tensor) -> None:
        shape, pool = cache.shape, cache.pool
        assert pool.is_contiguous() and rope_table.is_contiguous()
        self._pool, self._batch, self._rope_table = pool, batch, rope_table
        spans = len(batch.spans)
        # Graphs capture the first branch, so it may use the batch's shape but not its spans.
        if batch.token_ids.shape[0] == spans:
            splits = count_splits(spans, shape.kv_heads, _processors(pool.device))
            self._attend = partial(decode, batch=batch, splits=splits)
        else:
            tiles = list_tiles(batch, pool[0], shape.heads // shape.kv_heads)
            self._attend = partial(prefill, batch=batch, tiles=tiles)

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        pool = self._pool[layer]
        return rotate_and_store(qkv, pool, self._batch, self._rope_table, qk_norms, eps)

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        return self._attend(queries.contiguous(), self._pool[layer], window=window).flatten(1)


def _processors(device: torch.device) -> int:
    if device.type != "cuda":  # The tests run the kernels in Triton's interpreter.
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
