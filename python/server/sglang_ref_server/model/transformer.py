"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.runner import Span
from .architecture import EMBEDDING, HEAD, Architecture
from .batch import Batch
from .inserts import apply_inserts
from .lora import Pairs, adapter_runs
from .ops import KvCache, Linear, Ops
from .weights import Weights

# One matrix product serves the projections that share their input.
_PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_AdapterProducts = dict[tuple[int, str], tuple[Linear, Linear]]  # By layer and product.


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qk_norms: tuple[Tensor, Tensor] | None
    mlp_norm: Tensor
    products: dict[str, Linear]
    window: int | None


class Transformer:
    def __init__(self, architecture: Architecture, weights: Weights, ops: Ops) -> None:
        self._architecture = architecture
        self._ops = ops
        self._embedding = ops.embedding(weights.read(EMBEDDING))
        self._layers = [self._load_layer(weights, index) for index in range(architecture.layers)]
        self._norm = ops.vector(weights.read("model.norm.weight"))
        self._head = (
            ops.linear([weights.read(HEAD)]) if HEAD in weights else self._embedding.as_linear()
        )

    def forward(self, batch: Batch, cache: KvCache, rope_table: Tensor) -> Tensor:
        """Store the batch's KV and return its final hidden states, [tokens, hidden]."""
        ops, eps = self._ops, self._architecture.norm_eps
        adapters = self.prepare_adapters(batch.spans)

        def project(index: int, name: str, x: Tensor, add_to: Tensor | None = None) -> Tensor:
            out = self._layers[index].products[name](x, add_to)
            for rows, products in adapters:
                if pair := products.get((index, name)):
                    pair[1](pair[0](x[rows]), add_to=out[rows])
            return out

        attention = cache.attention(batch, rope_table)
        hidden = self._embedding.lookup(batch.token_ids)
        apply_inserts(hidden, batch.spans)
        for index, layer in enumerate(self._layers):
            qkv = project(index, "qkv", ops.rms_norm(hidden, layer.attention_norm, eps))
            queries = attention.rotate_and_store(index, qkv, layer.qk_norms, eps)
            hidden = project(
                index, "output", attention.attend(index, queries, layer.window), hidden
            )
            gate_up = project(index, "gate_up", ops.rms_norm(hidden, layer.mlp_norm, eps))
            hidden = project(index, "down", ops.silu_gate(gate_up), hidden)
        return ops.rms_norm(hidden, self._norm, eps)

    def prepare_adapters(self, spans: Sequence[Span]) -> list[tuple[slice, _AdapterProducts]]:
        return [(rows, each.prepared(self._load_adapter)) for rows, each in adapter_runs(spans)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        prefix = f"model.layers.{index}"

        def vector(name: str) -> Tensor:
            return self._ops.vector(weights.read(f"{prefix}.{name}.weight"))

        def linear(names: Sequence[str]) -> Linear:
            parts = [weights.read(f"{prefix}.{name}.weight") for name in names]
            biases = [f"{prefix}.{name}.bias" for name in names]
            return self._ops.linear(parts, [weights.read(n) for n in biases if n in weights])

        qk_norms = None
        if self._architecture.qk_norm:
            qk_norms = (vector("self_attn.q_norm"), vector("self_attn.k_norm"))
        return Layer(
            attention_norm=vector("input_layernorm"),
            qk_norms=qk_norms,
            mlp_norm=vector("post_attention_layernorm"),
            products={product: linear(names) for product, names in _PRODUCTS.items()},
            window=self._architecture.windows[index],
        )

    def _load_adapter(self, pairs: Pairs) -> _AdapterProducts:
        targets, products = self._architecture.lora_targets(), {}
        for index in range(len(self._layers)):
            for product, members in _PRODUCTS.items():
                names = [f"model.layers.{index}.{member}" for member in members]
                if downs := [pairs[name][0] for name in names if name in pairs]:
                    ups = [
                        pairs[n][1] if n in pairs else torch.empty(targets[n][0], 0) for n in names
                    ]
                    up = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
                    products[index, product] = self._ops.linear(downs), self._ops.linear([up])
        return products
