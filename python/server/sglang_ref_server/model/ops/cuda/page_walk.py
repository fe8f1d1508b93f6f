"""The loop of both attention kernels: a running softmax over a range of one sequence's pages."""

import math

import triton
import triton.language as tl
from torch import Tensor

MIN_TILE = 16  # `tl.dot` takes no shorter side.
_MAX_TILE = 64
# Several tiles of keys and values are in flight, and some GPUs have under 100 kB of shared memory.
_TILE_BYTES = 16384
_NO_WINDOW = 2**31 - 1


def tile_rows(pool: Tensor) -> int:
    """How many keys, or queries, a program holds at once."""
    if pool.itemsize == 4:
        return MIN_TILE  # Exact float32 has no tensor cores, so its products are unrolled.
    return max(min(_TILE_BYTES // (_padded_dim(pool) * pool.itemsize), _MAX_TILE), MIN_TILE)


def walk_arguments(
    queries: Tensor, pool: Tensor, page_size: int, window: int | None
) -> dict[str, float]:
    """Return the arguments that both kernels take by name. `pool` is one layer's KV."""
    _, heads, head_dim = queries.shape
    kv_heads = pool.shape[1] // 2
    return {
        "window": min(window or _NO_WINDOW, _NO_WINDOW),
        "scale": math.log2(math.e) / math.sqrt(head_dim),  # The softmax is in base 2.
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "HEAD_DIM": head_dim,
        "PAGE_SIZE": page_size,
        "BLOCK_KEYS": tile_rows(pool),
        "BLOCK_DIM": _padded_dim(pool),
    }


def _padded_dim(pool: Tensor) -> int:
    return max(int(triton.next_power_of_2(pool.shape[2])), MIN_TILE)


@triton.jit
def walk_pages(
    queries: tl.tensor,
    positions: tl.tensor,
    head_keys: tl.tensor,
    page_ids: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend from `queries` at `positions` to the places `first` up to `end` of one KV head.

    `head_keys` points at that head's key in slot 0. Returns each row's mix of values, and the
    base 2 logarithm of its softmax's denominator.
    """
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    # The peak starts finite, so that a row whose window starts in a later tile does not compute inf
    # - inf.
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for start in range(first, end, BLOCK_KEYS):
        places = start + tl.arange(0, BLOCK_KEYS)
        written = places < end  # Any other slot may hold NaN, so it is never loaded.
        pages = tl.load(page_ids + places // PAGE_SIZE, mask=written, other=0)
        slots = pages.to(tl.int64) * PAGE_SIZE + places % PAGE_SIZE
        sources = head_keys + slots[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims
        inside = written[:, None] & (dims < HEAD_DIM)
        keys = tl.load(sources, mask=inside, other=0.0)
        values = tl.load(sources + KV_HEADS * HEAD_DIM, mask=inside, other=0.0)

        # "ieee" keeps float32 from being rounded to TF32; it leaves the half types alone.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = positions[:, None] - places[None, :]
        seen = written[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        peak = new_peak
    total = tl.maximum(total, 1e-30)  # A padding row may have seen nothing.
    return mixed / total[:, None], peak + tl.log2(total)
