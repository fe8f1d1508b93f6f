"""Linear layers from what torch ships. On a CPU, F.linear is several times slower than it need be.

The faster operators are not public, so each is used only if it is there and works.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...memory import require_room
from .interface import Linear

_HALF_EXPONENT = 15  # float16 holds everything below 2^16.


@dataclass(frozen=True, slots=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        product = F.linear(x, self.weight, self.bias)
        return product if add_to is None else add_to.add_(product)

    def matrix(self) -> Tensor:
        return self.weight


@dataclass(frozen=True, slots=True)
class _HalfStoredLinear:
    """FBGEMM reads float16 weights and sums in float32: half the memory traffic."""

    operator: Any
    packed: Any
    scale: float
    scale_tensor: Tensor  # torch would convert the float anew in each call.
    bias: Tensor | None

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        product: Tensor = self.operator(x, self.packed)
        if add_to is None:
            out = product.mul_(self.scale_tensor)
        else:
            out = add_to.add_(product, alpha=self.scale)
        return out if self.bias is None else out.add_(self.bias)

    def matrix(self) -> Tensor:
        scaled: Tensor = torch.ops.quantized.linear_unpack_fp16(self.packed)[0]
        return scaled.float() * self.scale


@dataclass(frozen=True, slots=True)
class _OneDnnLinear:
    packed: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self.packed, self.bias, "none", [], ""
        )
        return product if add_to is None else add_to.add_(product)

    def matrix(self) -> Tensor:
        return self.packed.to_dense()


def fastest_linear(weight: Tensor, bias: Tensor | None) -> tuple[Linear, int]:
    """Return the fastest layer that keeps every weight exact, and the bytes that it takes."""
    if weight.is_cpu and weight.dtype is torch.float32:
        with contextlib.suppress(AttributeError, RuntimeError):
            if half := _half_stored(weight, bias):
                return _tried(half, weight), weight.nbytes // 2
        with contextlib.suppress(AttributeError, RuntimeError):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
            return _tried(_OneDnnLinear(packed, bias), weight), weight.nbytes
    return TorchLinear(weight, bias), weight.nbytes


def _half_stored(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """Store the matrix as float16 if that is exact, as it is for most scaled bfloat16 ones."""
    largest = max(map(abs, map(float, weight.aminmax())))
    if not 1e-20 < largest < 1e20:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - _HALF_EXPONENT)
    scaled = weight / scale
    if not torch.equal(scaled.half().float(), scaled):
        return None
    require_room(weight.nbytes)  # FBGEMM ends the process if it finds none.
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    operator = torch.ops.quantized.linear_dynamic_fp16.default
    return _HalfStoredLinear(operator, packed, scale, torch.tensor(scale), bias)


def _tried(linear: Linear, weight: Tensor) -> Linear:
    linear(weight[:1])
    return linear
