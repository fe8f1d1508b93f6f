"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...engine.runner import Span
from ..batch import Batch
from ..inserts import apply_inserts
from ..lora import Pairs, adapter_runs
from ..ops import Embedding, KvCache, Linear, Ops
from ..updates.hot_swap import WeightSource
from .architecture import EMBEDDING, HEAD, Architecture

# One matrix product serves the projections that share their input.
_PRODUCTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
# The key is a layer's index and a product.
_AdapterProducts = dict[tuple[int, str], tuple[Linear, Linear]]
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_FINAL_NORM = "model.norm.weight"


@dataclass(frozen=True, slots=True)
class Layer:
    prefix: str
    window: int | None
    norms: dict[str, Tensor] = field(default_factory=dict)
    products: dict[str, Linear] = field(default_factory=dict)


class Transformer:
    """Stores the weights in the layout that the ops prefer, and computes the forward pass.

    `read` gives a weight back exactly as it was loaded, although projections are fused and packed.
    `LlamaModel` owns it, on the engine's thread.
    """

    def __init__(self, architecture: Architecture, weights: WeightSource, ops: Ops) -> None:
        self._architecture, self._ops = architecture, ops
        self._shapes = architecture.tensor_shapes()
        self.drop()
        self.load(weights)

    def drop(self) -> None:
        windows = enumerate(self._architecture.windows)
        self._layers = [Layer(f"model.layers.{index}", window) for index, window in windows]
        self.types: dict[str, torch.dtype] = {}  # Each stored weight arrived in this type.
        # Norms and biases are small, so they are also kept as they arrived.
        self._vectors: dict[str, Tensor] = {}
        self._embedding: Embedding | None = None
        self._head: Linear | None = None

    def load(self, weights: WeightSource) -> None:
        """Take the weights that `weights` has, one product at a time, and keep the others."""
        ops = self._ops

        def take(name: str) -> Tensor:
            if name not in weights:
                return self.read(name)
            tensor = weights.read(name)
            self.types[name] = tensor.dtype
            if tensor.dim() == 1:
                self._vectors[name] = tensor.clone()
            return tensor

        is_tied = HEAD not in self.types and HEAD not in weights
        # The head and the embedding are the largest, so the old ones go before the new are made.
        if HEAD in weights or (is_tied and EMBEDDING in weights):
            self._head = None
        if EMBEDDING in weights:
            self._embedding = None
            self._embedding = ops.embedding(take(EMBEDDING))
        if self._head is None and self._embedding is not None:
            self._head = self._embedding.as_linear() if is_tied else ops.linear([take(HEAD)])
        self._norm = ops.vector(take(_FINAL_NORM))
        for layer in self._layers:
            for norm in _NORMS:
                if (name := f"{layer.prefix}.{norm}.weight") in self._shapes:
                    layer.norms[norm] = ops.vector(take(name))
            for product, members in _PRODUCTS.items():
                matrices = [f"{layer.prefix}.{member}.weight" for member in members]
                biases = [f"{layer.prefix}.{member}.bias" for member in members]
                biases = [name for name in biases if name in self._shapes]
                if any(name in weights for name in (*matrices, *biases)):
                    parts = [take(name) for name in matrices]
                    layer.products[product] = ops.linear(parts, [take(name) for name in biases])

    def read(self, name: str) -> Tensor:
        """Return a copy of one weight, on the CPU and in the type that it arrived in."""
        if name in self._vectors:
            return self._vectors[name].clone()
        if name in (EMBEDDING, HEAD):
            name = name if name in self.types else EMBEDDING
            table = self._head if name == HEAD else self._embedding
            assert table is not None
            rows = table.matrix()
        else:
            _, _, index, member = name.removesuffix(".weight").split(".", 3)
            layer = self._layers[int(index)]
            product, members = next(pair for pair in _PRODUCTS.items() if member in pair[1])
            sizes = [self._shapes[f"{layer.prefix}.{each}.weight"][0] for each in members]
            rows = layer.products[product].matrix().split_with_sizes(sizes)[members.index(member)]
        return rows.to("cpu", self.types[name], copy=True)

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

        assert self._embedding is not None
        attention = cache.attention(batch, rope_table)
        hidden = self._embedding.lookup(batch.token_ids)
        apply_inserts(hidden, batch.spans)
        for index, layer in enumerate(self._layers):
            attention_norm, mlp_norm, *qk = layer.norms.values()
            qkv = project(index, "qkv", ops.rms_norm(hidden, attention_norm, eps))
            queries = attention.rotate_and_store(index, qkv, (qk[0], qk[1]) if qk else None, eps)
            hidden = project(
                index, "output", attention.attend(index, queries, layer.window), hidden
            )
            gate_up = project(index, "gate_up", ops.rms_norm(hidden, mlp_norm, eps))
            hidden = project(index, "down", ops.silu_gate(gate_up), hidden)
        return ops.rms_norm(hidden, self._norm, eps)

    def prepare_adapters(self, spans: Sequence[Span]) -> list[tuple[slice, _AdapterProducts]]:
        return [(rows, each.prepared(self._load_adapter)) for rows, each in adapter_runs(spans)]

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None
        return self._head(hidden).float()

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
