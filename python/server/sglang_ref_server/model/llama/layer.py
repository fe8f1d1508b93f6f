"""One layer's weights, and what they compute: attention, and then an MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops import Attention, Experts, Linear, Ops
from ..ops.interface import Prelude, RmsNorm, run_prelude
from ..transfer import upload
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
    experts: Experts | None = None


@dataclass(frozen=True, slots=True)
class LayerPass:
    """Takes one batch through the parts of a layer. Each adds its result to `hidden`, in place."""

    architecture: Architecture
    ops: Ops
    adapters: Sequence[tuple[slice, AdapterProducts]]
    chosen: list[Tensor]  # Each layer with experts appends their ids, [tokens, top_k].

    def attend(self, layer: Layer, hidden: Tensor, attention: Attention) -> Tensor:
        norms, eps = layer.norms, self.architecture.norm_eps
        qkv = self._project(layer, "qkv", RmsNorm(norms["qkv"], eps), hidden)
        qk_norms = (norms["queries"], norms["keys"]) if "queries" in norms else None
        queries = attention.rotate_and_store(layer.index, qkv, qk_norms, eps)
        mixed = attention.attend(layer.index, queries, layer.window)
        return self._add(layer, "output", None, mixed, hidden)

    def mlp(self, layer: Layer, hidden: Tensor) -> Tensor:
        if layer.experts is not None:
            return self._mix(layer, layer.experts, hidden)
        norm = RmsNorm(layer.norms["gate_up"], self.architecture.norm_eps)
        gate_up = self._project(layer, "gate_up", norm, hidden)
        return self._add(layer, "down", self.architecture.activation, gate_up, hidden)

    def mlp_of(self, layer: Layer, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        """Like `mlp`, but the other rows may be left as they are."""
        # Adapters name ranges of the batch's rows, and every row's experts may be reported.
        if self.adapters or layer.experts is not None:
            return self.mlp(layer, hidden)
        index = upload(rows, torch.int64, hidden.device)
        return hidden.index_copy_(0, index, self.mlp(layer, hidden.index_select(0, index)))

    def _mix(self, layer: Layer, experts: Experts, hidden: Tensor) -> Tensor:
        mixture = self.architecture.mixture
        assert mixture is not None
        x = self.ops.rms_norm(hidden, layer.norms["gate_up"], self.architecture.norm_eps)
        logits = layer.products["router"](x)
        self.chosen.append(experts(x, logits, mixture.top_k, mixture.renormalises, hidden))
        return hidden

    def _add(
        self, layer: Layer, name: str, before: Prelude | None, x: Tensor, hidden: Tensor
    ) -> Tensor:
        """Add a part's last product to `hidden`, through a norm if the layer has one there."""
        if name not in layer.norms:
            return self._project(layer, name, before, x, hidden)
        out = self._project(layer, name, before, x)
        return self.ops.add_rms_norm(out, layer.norms[name], self.architecture.norm_eps, hidden)

    def _project(
        self,
        layer: Layer,
        name: str,
        before: Prelude | None,
        x: Tensor,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if before is not None:
            if not self.adapters:
                return self.ops.project(before, layer.products[name], x, add_to)
            x = run_prelude(self.ops, before, x)  # The adapters read it too.
        out = layer.products[name](x, add_to)
        for rows, products in self.adapters:
            if pair := products.get((layer.index, name)):
                pair[1](pair[0](x[rows]), add_to=out[rows])
        return out
