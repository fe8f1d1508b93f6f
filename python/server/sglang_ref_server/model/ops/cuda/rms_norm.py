"""RMS norm, a row per program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_WARP = 256
_MAX_WARPS = 16


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // _VALUES_PER_WARP, 1), _MAX_WARPS)
    _rms_norm[(rows,)](x, weight, out, eps, WIDTH=width, BLOCK=block, num_warps=warps)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    gains = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / WIDTH + eps)
    tl.store(out + offsets, (values * scale * gains).to(out.dtype.element_ty), mask=inside)
