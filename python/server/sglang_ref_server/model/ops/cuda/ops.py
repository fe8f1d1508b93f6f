"""The torch ops, with Triton kernels in place of the row ops, attention and the draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....engine.request import Sampling
from ...batch import Batch
from ..interface import Attention, KvCache, KvShape, Linear
from ..torch_attention import TorchKvCache
from ..torch_linear import TorchLinear
from ..torch_ops import TorchOps
from .attention import TritonAttention
from .draw import draw
from .rms_norm import rms_norm
from .silu_gate import silu_gate


class TritonOps(TorchOps):
    """The `Ops` for CUDA. The self-test turns the kernels off if they disagree with torch.

    Weights and KV are laid out as for the torch ops, so one loaded model runs on either.
    """

    name = "triton"
    uses_kernels = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.repacks = False  # Weights are then laid out as on a GPU under the interpreter too.

    def use_kernels(self, enabled: bool) -> None:
        self.uses_kernels = enabled
        self.name = TritonOps.name if enabled else TorchOps.name

    def linear(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Linear:
        weight = self._load(weights)
        return TorchLinear(weight, self._load(biases)) if biases else _UnbiasedLinear(weight)

    def kv_cache(self, shape: KvShape) -> KvCache:
        return _KvCache(shape, self)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps) if self.uses_kernels else super().rms_norm(x, weight, eps)

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        return silu_gate(gate_up) if self.uses_kernels else super().silu_gate(gate_up)

    def draw(
        self, logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]
    ) -> Tensor:
        return (draw if self.uses_kernels else super().draw)(logprobs, sampling, uniforms)


@dataclass(frozen=True, slots=True)
class _UnbiasedLinear:
    """cuBLAS adds the residual as it writes the product, which saves a launch."""

    weight: Tensor

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight) if add_to is None else add_to.addmm_(x, self.weight.T)

    def matrix(self) -> Tensor:
        return self.weight


class _KvCache(TorchKvCache):
    """The torch KV pool, with Triton's attention for as long as the kernels are on."""

    def __init__(self, shape: KvShape, ops: TritonOps) -> None:
        super().__init__(shape, ops.device, ops.dtype)
        self._ops = ops

    def attention(self, batch: Batch, rope_table: Tensor) -> Attention:
        if self._ops.uses_kernels:
            return TritonAttention(self, batch, rope_table)
        return super().attention(batch, rope_table)
