"""One layer's weights, and what they compute: attention, and then an MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..ops import Linear, Ops
from ..ops.interface import Attention
from .architecture import Architecture

# The key is a layer's index and a product.
AdapterProducts = dict[tuple[int, str], tuple[Linear, Linear]]


@dataclass(slots=True)
class Layer:
    """Its norms and products have the keys that `Architecture.norms` and `products` give them."""

    index: int
    window: int | None
    norms: dict[str, Tensor] = field(default_factory=dict)
    products: dict[str, Linear] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class LayerPass:
    """Takes one batch through the parts of a layer. Each adds its result to `hidden`, in place."""

    architecture: Architecture
    ops: Ops
    adapters: Sequence[tuple[slice, AdapterProducts]]

    def attend(self, layer: Layer, hidden: Tensor, attention: Attention) -> Tensor:
        norms, eps = layer.norms, self.architecture.norm_eps
        qkv = self._project(layer, "qkv", self.ops.rms_norm(hidden, norms["qkv"], eps))
        qk_norms = (norms["queries"], norms["keys"]) if "queries" in norms else None
        queries = attention.rotate_and_store(layer.index, qkv, qk_norms, eps)
        mixed = attention.attend(layer.index, queries, layer.window)
        return self._add(layer, "output", mixed, hidden)

    def mlp(self, layer: Layer, hidden: Tensor) -> Tensor:
        x = self.ops.rms_norm(hidden, layer.norms["gate_up"], self.architecture.norm_eps)
        gate = self.ops.gelu_gate if self.architecture.activation == "gelu" else self.ops.silu_gate
        return self._add(layer, "down", gate(self._project(layer, "gate_up", x)), hidden)

    def _add(self, layer: Layer, name: str, x: Tensor, hidden: Tensor) -> Tensor:
        """Add a part's last product to `hidden`, through a norm if the layer has one there."""
        if name not in layer.norms:
            return self._project(layer, name, x, hidden)
        out = self._project(layer, name, x)
        return self.ops.add_rms_norm(out, layer.norms[name], self.architecture.norm_eps, hidden)

    def _project(self, layer: Layer, name: str, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        out = layer.products[name](x, add_to)
        for rows, products in self.adapters:
            if pair := products.get((layer.index, name)):
                pair[1](pair[0](x[rows]), add_to=out[rows])
        return out
