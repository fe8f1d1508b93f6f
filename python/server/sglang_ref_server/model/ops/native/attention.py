"""The KV cache in the kernels' layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...batch import Batch
from ..interface import Attention, KvShape
from . import _kernels
from ._kernels import BLOCK_SLOTS
from .machine import Machine
from .memory import address, reserve


class NativeKvCache:
    """The KV pool in blocks of slots, as kernels.h describes. Untouched blocks take no memory."""

    def __init__(self, machine: Machine, shape: KvShape) -> None:
        self.machine, self.shape = machine, shape
        # There is one block more than the slots need: see Cache in kernels.h.
        blocks = math.ceil(shape.page_count * shape.page_size / BLOCK_SLOTS) + 1
        sizes = (shape.layers, blocks, shape.kv_heads, 2, BLOCK_SLOTS * shape.head_dim)
        pool = reserve(math.prod(sizes) * 4, huge_pages=True).view(torch.float32).view(sizes)
        keys, values = pool.unbind(3)
        # Both are [layer, block, kv head, slot in the block, head_dim].
        self._keys = keys.view(*sizes[:3], shape.head_dim, BLOCK_SLOTS).transpose(3, 4)
        self._values = values.view(*sizes[:3], BLOCK_SLOTS, shape.head_dim)
        dimensions = (shape.heads, shape.kv_heads, shape.head_dim)
        self.layers = [(layer.data_ptr(), *dimensions) for layer in pool]

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        size = self.shape.page_size
        run = math.gcd(size, BLOCK_SLOTS)  # This many slots of a page always share a block.
        for source, target in copies:
            for offset in range(0, size, run):
                for half in (self._keys, self._values):
                    slots = (page * size + offset for page in (source, target))
                    old, new = (
                        half[:, s // BLOCK_SLOTS].narrow(2, s % BLOCK_SLOTS, run) for s in slots
                    )
                    new.copy_(old)

    def read(self, slots: Tensor) -> Tensor:
        blocks, places = slots // BLOCK_SLOTS, slots % BLOCK_SLOTS
        halves = [half[:, blocks, :, places] for half in (self._keys, self._values)]
        return torch.stack(halves, dim=2).reshape(len(slots), -1)

    def write(self, slots: Tensor, rows: Tensor) -> None:
        blocks, places, shape = slots // BLOCK_SLOTS, slots % BLOCK_SLOTS, self.shape
        halves = rows.view(len(slots), shape.layers, 2, shape.kv_heads, shape.head_dim).unbind(2)
        self._keys[:, blocks, :, places], self._values[:, blocks, :, places] = halves

    def attention(self, batch: Batch, rope_table: Tensor) -> Attention:
        return NativeAttention(self, batch, rope_table)


class NativeAttention:
    """One batch's attention. All layers share its buffers, so a result lasts until the next."""

    def __init__(self, cache: NativeKvCache, batch: Batch, rope_table: Tensor) -> None:
        shape, rows = cache.shape, len(batch.token_ids)
        assert rope_table.shape[1] == shape.head_dim and batch.page_size == shape.page_size
        assert all(span.end <= len(rope_table) for span in batch.spans)
        assert all(max(span.page_ids) < shape.page_count for span in batch.spans)
        self._machine, self._layers = cache.machine, cache.layers
        self._kept_alive = (cache, batch, rope_table)
        self._qkv_shape = (rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        self._queries = self._machine.floats(rows, shape.heads, shape.head_dim)
        self._out = self._machine.floats(rows, shape.heads * shape.head_dim)

        def integers(*tensors: Tensor) -> list[int]:
            return [address(tensor, torch.int32) for tensor in tensors]

        self._places = (address(rope_table), *integers(batch.positions, batch.slots), rows)
        tables = integers(batch.first_rows, batch.lengths, batch.page_table)
        self._spans = (*tables, *batch.page_table.shape, shape.page_size)

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        assert qkv.shape == self._qkv_shape
        norms = (0, 0) if qk_norms is None else tuple(map(address, qk_norms))
        cache, queries = self._layers[layer], self._queries.data_ptr()
        _kernels.rotate_and_store(
            self._machine.handle, cache, address(qkv), queries, norms, self._places, eps
        )
        return self._queries

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        assert queries is self._queries
        cache, out = self._layers[layer], self._out.data_ptr()
        _kernels.attend(
            self._machine.handle, cache, queries.data_ptr(), out, self._spans, window or 0
        )
        return self._out
