"""Joins the parts of a split attention, each weighted by its share of the softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 64


def merge_splits(parts: Tensor, log_totals: Tensor, dtype: torch.dtype) -> Tensor:
    """Join the parts. One whose log total is -inf was never written, and is not read."""
    spans, heads, splits, head_dim = parts.shape
    out = parts.new_empty(spans, heads, head_dim, dtype=dtype)
    _merge_splits[(spans * heads,)](
        parts,
        log_totals,
        out,
        splits,
        HEAD_DIM=head_dim,
        BLOCK_SPLITS=MAX_SPLITS,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
    )
    return out


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    indices, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    rows = head * splits + indices
    logs = tl.load(log_totals + rows, mask=indices < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, axis=0))
    inside = (weights > 0)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + rows[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(out + head * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
