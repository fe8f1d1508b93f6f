"""Attention for spans of one token, split over the context so that a few streams fill the GPU.

The grid depends only on the number of spans. Each program works out its share from the lengths on
the device, so one captured launch serves contexts of any length. Programs of longer spans do
nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...batch import Batch
from .merge_splits import MAX_SPLITS, merge_splits
from .page_walk import MIN_TILE, walk_arguments, walk_pages

_PROGRAMS_PER_PROCESSOR = 2
_MIN_SPLITS = 4  # Even a full batch may hold one stream far longer than the rest.


def count_splits(spans: int, kv_heads: int, processors: int) -> int:
    wanted: int = triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors, spans * kv_heads)
    return min(max(wanted, _MIN_SPLITS), MAX_SPLITS)


def decode(
    queries: Tensor, pool: Tensor, out: Tensor, batch: Batch, splits: int, window: int | None
) -> None:
    """Fill the rows of `out` that belong to spans of one token."""
    spans, (_, heads, head_dim) = batch.lengths.shape[0], queries.shape
    kv_heads = pool.shape[1] // 2
    parts = queries.new_empty(spans, heads, splits, head_dim, dtype=torch.float32)
    log_totals = parts.new_empty(spans, heads, splits)
    _decode[(spans, kv_heads, splits)](
        queries,
        pool,
        parts,
        log_totals,
        batch.first_rows,
        batch.lengths,
        batch.page_table,
        batch.page_table.stride(0),
        splits,
        BLOCK_ROWS=max(triton.next_power_of_2(heads // kv_heads), MIN_TILE),
        **walk_arguments(queries, pool, batch.page_size, window),
    )
    merge_splits(parts, log_totals, batch.first_rows, out)


@triton.jit(
    do_not_specialize=["first_rows", "lengths", "page_table", "table_stride", "splits", "window"]
)
def _decode(
    queries: tl.tensor,
    pool: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    first_rows: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    span, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + span)
    oldest = tl.maximum(length - window, 0)
    share = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    first = oldest + split * share

    rows = tl.arange(0, BLOCK_ROWS)
    token = tl.load(first_rows + span)
    heads = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows
    results = ((span * KV_HEADS + kv_head) * GROUP + rows) * splits + split
    if (first < length) & (tl.load(first_rows + span + 1) == token + 1):
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        inside = (rows < GROUP)[:, None] & (dims < HEAD_DIM)
        mixed, log_total = walk_pages(
            tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask=inside, other=0.0),
            tl.zeros([BLOCK_ROWS], tl.int32) + (length - 1),
            pool + kv_head * HEAD_DIM,
            page_table + span * table_stride,
            first,
            tl.minimum(first + share, length),
            window,
            scale,
            KV_HEADS,
            HEAD_DIM,
            PAGE_SIZE,
            BLOCK_ROWS,
            BLOCK_KEYS,
            BLOCK_DIM,
        )
        tl.store(parts + results[:, None] * HEAD_DIM + dims, mixed, mask=inside)
        tl.store(log_totals + results, log_total, mask=rows < GROUP)
    else:
        tl.store(log_totals + results, float("-inf"), mask=rows < GROUP)
