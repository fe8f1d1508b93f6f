"""Joins the parts of a split attention, each weighted by its share of the softmax."""

import triton
import triton.language as tl
from torch import Tensor

MAX_SPLITS = 64


def merge_splits(parts: Tensor, log_totals: Tensor, first_rows: Tensor, out: Tensor) -> None:
    """Join the parts of each span of one token into its row of `out`.

    A part whose log total is -inf was never written, and is not read.
    """
    spans, heads, splits, head_dim = parts.shape
    _merge_splits[(spans, heads)](
        parts,
        log_totals,
        first_rows,
        out,
        splits,
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK_SPLITS=MAX_SPLITS,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
    )


@triton.jit(do_not_specialize=["first_rows", "splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    first_rows: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    span, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(first_rows + span)
    if tl.load(first_rows + span + 1) != token + 1:
        return
    indices, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    rows = (span * HEADS + head) * splits + indices
    logs = tl.load(log_totals + rows, mask=indices < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, axis=0))
    inside = (weights > 0)[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(parts + rows[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    target = out + (token.to(tl.int64) * HEADS + head) * HEAD_DIM
    tl.store(target + dims, merged.to(out.dtype.element_ty), mask=dims < HEAD_DIM)
