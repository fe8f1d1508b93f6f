"""Every op in plain torch, on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engine.request import Sampling
from . import torch_sampling
from .interface import Embedding, Expert, Experts, KvCache, KvShape, Linear, Prelude, run_prelude
from .torch_attention import TorchKvCache, rms_norm
from .torch_experts import TorchExperts
from .torch_linear import TorchLinear, fastest_linear


@dataclass(frozen=True, slots=True)
class TorchEmbedding:
    ops: "TorchOps"
    weight: Tensor

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, token_ids)

    def matrix(self) -> Tensor:
        return self.weight

    def as_linear(self) -> Linear:
        return self.ops.linear([self.weight]) if self.ops.repacks else TorchLinear(self.weight)


class TorchOps:
    """The reference `Ops`. Its only state is the count of weight bytes that it has loaded."""

    name = "torch"
    keeps_q8 = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.weight_bytes = 0
        self.repacks = device.type == "cpu" and dtype is torch.float32  # See `fastest_linear`.

    def vector(self, weight: Tensor) -> Tensor:
        return self._load([weight])

    def linear(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Linear:
        linear, size = fastest_linear(self._join(weights), self._load(biases) if biases else None)
        self.weight_bytes += size
        return linear

    def embedding(self, weight: Tensor) -> Embedding:
        return TorchEmbedding(self, self._load([weight]))

    def experts(self, experts: Sequence[Expert]) -> Experts:
        return TorchExperts(experts, self.silu_gate)

    def overwriter(
        self, layer: Linear | Embedding, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()
    ) -> Callable[[], None] | None:
        """A GPU seldom has room for a second copy of the model."""
        if self.repacks:
            return None
        places = _places(layer.matrix(), weights)
        if biases:
            assert isinstance(layer, TorchLinear) and layer.bias is not None
            places += _places(layer.bias, biases)
        return lambda: _fill(places)

    def kv_cache(self, shape: KvShape) -> KvCache:
        return TorchKvCache(shape, self.device, self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)

    def project(
        self, before: Prelude, layer: Linear, x: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        return layer(run_prelude(self, before, x), add_to)

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def gelu_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.gelu(gate, approximate="tanh").mul_(up)

    def add_rms_norm(self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor) -> Tensor:
        return add_to.add_(self.rms_norm(x, weight, eps))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(torch.tensor(factor, dtype=x.dtype).item())

    def log_softmax(self, logits: Tensor, temperatures: Sequence[float]) -> Tensor:
        return torch_sampling.log_softmax(logits, temperatures)

    def draw(
        self, logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]
    ) -> Tensor:
        return torch_sampling.draw(logprobs, sampling, uniforms)

    def top(self, values: Tensor, count: int) -> Tensor:
        return torch_sampling.top(values, count)

    def _load(self, parts: Sequence[Tensor]) -> Tensor:
        whole = self._join(parts)
        self.weight_bytes += whole.nbytes
        return whole

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        # This always copies: a view of the checkpoint would change when someone overwrites the
        # file.
        rows = sum(map(len, parts))
        whole = torch.empty(rows, *parts[0].shape[1:], device=self.device, dtype=self.dtype)
        _fill(_places(whole, parts))
        return whole


def _places(whole: Tensor, parts: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair each part with its rows of the whole."""
    return list(zip(whole.split_with_sizes([len(part) for part in parts]), parts, strict=True))


def _fill(places: Sequence[tuple[Tensor, Tensor]]) -> None:
    for target, part in places:
        target.copy_(part)
