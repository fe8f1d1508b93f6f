"""Splits the QKV projection: it rotates queries and keys, and stores keys and values."""

import triton
import triton.language as tl
from torch import Tensor

from ...batch import Batch

_HEADS_PER_PROGRAM = 8


def rotate_and_store(
    qkv: Tensor,
    pool: Tensor,
    batch: Batch,
    rope_table: Tensor,
    qk_norms: tuple[Tensor, Tensor] | None,
    eps: float,
) -> Tensor:
    """Store KV in one layer's `pool`, and return the queries, [tokens, heads, head_dim]."""
    _, stored_heads, head_dim = pool.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // head_dim
    queries = qkv.new_empty(tokens, all_heads - stored_heads, head_dim)
    _rotate_and_store[(tokens, triton.cdiv(all_heads, _HEADS_PER_PROGRAM))](
        qkv.contiguous(),
        queries,
        pool,
        batch.positions,
        batch.slots,
        rope_table,
        *(qk_norms or (None, None)),
        eps,
        HEADS=all_heads - stored_heads,
        KV_HEADS=stored_heads // 2,
        HALF=head_dim // 2,
        NORM=qk_norms is not None,
        BLOCK_HEADS=_HEADS_PER_PROGRAM,
        BLOCK_PAIRS=triton.next_power_of_2(head_dim // 2),
    )
    return queries


# A batch's vectors are aligned differently from step to step, which must not compile anew.
@triton.jit(do_not_specialize=["positions", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope_table: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Dimension i of a head turns with dimension i + HALF: `low` with `high`."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    is_pair = pairs < HALF
    inside = (heads < HEADS + 2 * KV_HEADS) & is_pair
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * (2 * HALF) + pairs
    plain_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    plain_high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    low, high = plain_low, plain_high
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + eps)[:, None]
        low *= scale * _gains(q_norm + pairs, k_norm + pairs, is_pair, is_query)
        high *= scale * _gains(q_norm + HALF + pairs, k_norm + HALF + pairs, is_pair, is_query)

    angles = rope_table + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, mask=is_pair, other=0.0)
    sin = tl.load(angles + HALF, mask=is_pair, other=0.0)
    new_low = tl.where(is_value, plain_low, low * cos - high * sin).to(pool.dtype.element_ty)
    new_high = tl.where(is_value, plain_high, high * cos + low * sin).to(pool.dtype.element_ty)

    target = queries + (token * HEADS + heads) * (2 * HALF) + pairs
    tl.store(target, new_low, mask=inside & is_query)
    tl.store(target + HALF, new_high, mask=inside & is_query)
    slot = tl.load(slots + token).to(tl.int64)
    cached = pool + (slot * (2 * KV_HEADS) + heads - HEADS) * (2 * HALF) + pairs
    tl.store(cached, new_low, mask=inside & (heads >= HEADS))
    tl.store(cached + HALF, new_high, mask=inside & (heads >= HEADS))


@triton.jit
def _gains(q_norm: tl.tensor, k_norm: tl.tensor, mask: tl.tensor, is_query: tl.tensor) -> tl.tensor:
    for_queries = tl.load(q_norm, mask=mask, other=0.0).to(tl.float32)
    for_keys = tl.load(k_norm, mask=mask, other=0.0).to(tl.float32)
    return tl.where(is_query, for_queries, for_keys)
