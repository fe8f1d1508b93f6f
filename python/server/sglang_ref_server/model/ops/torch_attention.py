"""Paged attention in plain torch: gather each span's keys and values, then call SDPA."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..transfer import upload
from .interface import Attention, KvShape

# Spans that are attended together gather at most this many padded tokens.
_GROUP_TOKENS = 16384


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu and x.dtype is torch.float32:  # On the CPU, F.rms_norm takes three times the ops.
        floor, root = _norm_constants(x.shape[-1], eps)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)
        return (x * weight).mul_(root / length)
    return F.rms_norm(x.float(), x.shape[-1:], None, eps).to(x.dtype).mul_(weight)


@cache
def _norm_constants(width: int, eps: float) -> tuple[Tensor, Tensor]:
    return torch.tensor((width * eps) ** 0.5), torch.tensor(width**0.5)


class TorchKvCache:
    """The KV pool as one tensor. The Triton kernels use the same layout."""

    def __init__(self, shape: KvShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        slots = shape.page_count * shape.page_size
        # The shape is [layer, slot, keys then values, head_dim]. The pool is not initialised, so on
        # a CPU unused pages take no memory.
        self.pool = torch.empty(
            shape.layers, slots, 2 * shape.kv_heads, shape.head_dim, device=device, dtype=dtype
        )

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        pages = self.pool.view(self.shape.layers, self.shape.page_count, -1)
        for source, target in copies:
            pages[:, target] = pages[:, source]

    def read(self, slots: Tensor) -> Tensor:
        return self.pool[:, slots].transpose(0, 1).reshape(len(slots), -1).contiguous()

    def write(self, slots: Tensor, rows: Tensor) -> None:
        self.pool[:, slots] = rows.view(len(slots), -1, *self.pool.shape[2:]).transpose(0, 1)

    def attention(self, batch: Batch, rope_table: Tensor) -> Attention:
        return TorchAttention(self, batch, rope_table)


@dataclass(frozen=True, slots=True)
class _Group:
    """Spans with the same number of queries, padded to the longest context."""

    rows: Tensor  # [spans * queries]
    slots: Tensor  # [spans, context]
    mask: Tensor  # [spans, 1, queries, context]


class TorchAttention:
    """One batch's attention. It builds each window's masks once, and reuses them in all layers."""

    def __init__(self, kv_cache: TorchKvCache, batch: Batch, rope_table: Tensor) -> None:
        self._shape, self._pool, self._batch = kv_cache.shape, kv_cache.pool, batch
        self._slots = batch.slots.long()
        cos, sin = rope_table.index_select(0, batch.positions)[:, None].chunk(2, dim=2)
        self._cos, self._sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        self._groups: dict[int | None, list[_Group]] = {}

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        heads, kv_heads, head_dim = self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        qkv = qkv.view(len(qkv), -1, head_dim)
        qk = qkv[:, : heads + kv_heads]
        if qk_norms is not None:
            qk[:, :heads] = rms_norm(qk[:, :heads], qk_norms[0], eps)
            qk[:, heads:] = rms_norm(qk[:, heads:], qk_norms[1], eps)
        torch.addcmul(qk.roll(head_dim // 2, dims=2).mul_(self._sin), qk, self._cos, out=qk)
        self._pool[layer].index_copy_(0, self._slots, qkv[:, heads:])
        return qkv[:, :heads]

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        if window not in self._groups:
            self._groups[window] = [self._group(spans, window) for spans in _similar(self._batch)]
        groups, pool = self._groups[window], self._pool[layer]
        if len(groups) == 1:
            return self._attend(groups[0], queries, pool)
        result = queries.new_empty(queries.shape).flatten(1)
        for group in groups:
            result.index_copy_(0, group.rows, self._attend(group, queries[group.rows], pool))
        return result

    def _attend(self, group: _Group, queries: Tensor, pool: Tensor) -> Tensor:
        spans, context = group.slots.shape
        tokens, heads, head_dim = queries.shape
        gathered = pool.index_select(0, group.slots.view(-1))
        keys, values = gathered.view(spans, context, -1, head_dim).transpose(1, 2).chunk(2, 1)
        if tokens == spans:  # The heads that share keys can stand in for a span's queries.
            grouped = queries.view(spans, self._shape.kv_heads, -1, head_dim)
            return F.scaled_dot_product_attention(grouped, keys, values, group.mask).reshape(
                tokens, -1
            )
        grouped = queries.view(spans, -1, heads, head_dim).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(grouped, keys, values, group.mask, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(tokens, -1)

    def _group(self, members: list[int], window: int | None) -> _Group:
        batch, device = self._batch, self._pool.device
        spans = [batch.spans[member] for member in members]
        chosen = upload(members, torch.int64, device)
        rows = batch.first_rows[chosen, None] + torch.arange(len(spans[0].token_ids), device=device)
        first = 0 if window is None else max(min(span.start for span in spans) - window + 1, 0)
        context = torch.arange(first, max(span.end for span in spans), device=device)
        # Padding repeats the last real slot: an unwritten one could hold NaN, which no mask hides.
        places = torch.minimum(context, batch.lengths[chosen, None] - 1)
        pages = batch.page_table[chosen].gather(1, places // batch.page_size).long()
        distance = batch.positions[rows][:, None, :, None] - context
        hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
        mask = self._pool.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return _Group(rows.view(-1), pages * batch.page_size + places % batch.page_size, mask)


def _similar(batch: Batch) -> list[list[int]]:
    """Group the spans that have equal query counts and contexts within a factor of two."""
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, span in enumerate(batch.spans):
        alike[len(span.token_ids), span.end.bit_length()].append(index)
    groups = []
    for (_, context_bits), members in alike.items():
        size = max(_GROUP_TOKENS >> context_bits, 1)
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups
