"""The gated activation."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def silu_gate(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _BLOCK))
    _silu_gate[grid](gate_up.contiguous(), out, WIDTH=width, BLOCK=_BLOCK)
    return out


@triton.jit
def _silu_gate(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + row * (2 * WIDTH) + columns
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=inside, other=0.0).to(tl.float32)
    product = gate * tl.sigmoid(gate) * up
    tl.store(out + row * WIDTH + columns, product.to(out.dtype.element_ty), mask=inside)
