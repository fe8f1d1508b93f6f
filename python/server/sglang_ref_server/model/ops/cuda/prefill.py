"""Attention for spans of more than one token.

A span has a row for each token and each query head of a group. A program takes one tile of those
rows for one KV head, so the heads of a group share every key and value that it loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...batch import Batch
from ...transfer import upload
from .page_walk import tile_rows, walk_arguments, walk_pages


def list_tiles(batch: Batch, pool: Tensor, group: int) -> Tensor:
    """List each tile's span and first row. A grid of spans by tiles would be mostly empty."""
    step = tile_rows(pool)
    tiles = [
        (index, row)
        for index, span in enumerate(batch.spans)
        if len(span.token_ids) > 1
        # Late rows see the most keys, so they start first.
        for row in reversed(range(0, len(span.token_ids) * group, step))
    ]
    return upload(tiles, torch.int32, pool.device)


def prefill(
    queries: Tensor, pool: Tensor, out: Tensor, batch: Batch, tiles: Tensor, window: int | None
) -> None:
    """Fill the rows of `out` that the tiles cover."""
    _prefill[(tiles.shape[0], pool.shape[1] // 2)](
        queries,
        pool,
        out,
        tiles,
        batch.first_rows,
        batch.lengths,
        batch.page_table,
        batch.page_table.stride(0),
        BLOCK_ROWS=tile_rows(pool),
        **walk_arguments(queries, pool, batch.page_size, window),
    )


@triton.jit(do_not_specialize=["first_rows", "lengths", "page_table", "table_stride", "window"])
def _prefill(
    queries: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    first_rows: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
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
    tile, kv_head = tiles + 2 * tl.program_id(0), tl.program_id(1)
    span, first_row = tl.load(tile), tl.load(tile + 1)
    first_token = tl.load(first_rows + span)
    token_count = tl.load(first_rows + span + 1) - first_token
    length = tl.load(lengths + span)
    start = length - token_count

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens = rows // GROUP
    heads = ((first_token + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    offsets = heads[:, None] * HEAD_DIM + dims
    inside = (tokens < token_count)[:, None] & (dims < HEAD_DIM)
    mixed, _ = walk_pages(
        tl.load(queries + offsets, mask=inside, other=0.0),
        start + tokens,
        pool + kv_head * HEAD_DIM,
        page_table + span.to(tl.int64) * table_stride,
        tl.maximum(start + first_row // GROUP - window + 1, 0),
        tl.minimum(start + (first_row + BLOCK_ROWS - 1) // GROUP + 1, length),
        window,
        scale,
        KV_HEADS,
        HEAD_DIM,
        PAGE_SIZE,
        BLOCK_ROWS,
        BLOCK_KEYS,
        BLOCK_DIM,
    )
    tl.store(out + offsets, mixed.to(out.dtype.element_ty), mask=inside)
