"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from ...cancellation import stop_if_cancelled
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
_Part = TypeVar("_Part", bound=Linear | Embedding)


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
        self.prepare(weights, is_tied=HEAD not in weights)()

    def drop(self) -> None:
        windows = enumerate(self._architecture.windows)
        self._layers = [Layer(f"model.layers.{index}", window) for index, window in windows]
        self.types: dict[str, torch.dtype] = {}  # Each stored weight arrived in this type.
        # Norms and biases are small, so they are also kept as they arrived.
        self._vectors: dict[str, Tensor] = {}
        self._embedding: Embedding | None = None
        self._head: Linear | None = None

    def prepare(self, weights: WeightSource, *, is_tied: bool) -> Callable[[], None]:
        """Return a function that puts in use the weights that `weights` has, and keeps the others.

        Nothing changes before it runs, and it needs no memory. A product is either built beside the
        old one, while its source is dropped, or later written over the old one.
        """
        ops, types, vectors = self._ops, dict(self.types), dict(self._vectors)
        writes: list[Callable[[], None]] = []

        def take(name: str) -> Tensor:
            stop_if_cancelled()
            if name not in weights:
                return self.read(name)
            tensor = weights.read(name)
            types[name] = tensor.dtype
            if tensor.dim() == 1:
                vectors[name] = tensor.clone()
            return tensor

        def renewed(old: _Part | None, build: Callable[..., _Part], *names: list[str]) -> _Part:
            if old is not None and not any(name in weights for each in names for name in each):
                return old
            tensors = [list(map(take, each)) for each in names]
            if old is None or (write := ops.overwriter(old, *tensors)) is None:
                return build(*tensors)
            writes.append(write)
            return old

        has_embedding = EMBEDDING in weights  # A source may forget what has been read.
        embedding = renewed(self._embedding, lambda parts: ops.embedding(*parts), [EMBEDDING])
        head = self._head
        if not is_tied:
            head = renewed(head if HEAD in types else None, ops.linear, [HEAD])
        elif has_embedding:
            types.pop(HEAD, None)
            head = embedding.as_linear()
        norm = ops.vector(take(_FINAL_NORM))
        layers = [Layer(old.prefix, old.window) for old in self._layers]
        for old, layer in zip(self._layers, layers, strict=True):
            for kind in _NORMS:
                if (name := f"{layer.prefix}.{kind}.weight") in self._shapes:
                    layer.norms[kind] = ops.vector(take(name))
            for product, members in _PRODUCTS.items():
                matrices = [f"{layer.prefix}.{member}.weight" for member in members]
                biases = [f"{layer.prefix}.{member}.bias" for member in members]
                biases = [name for name in biases if name in self._shapes]
                present = old.products.get(product)
                layer.products[product] = renewed(present, ops.linear, matrices, biases)

        def install() -> None:
            for write in writes:
                write()
            self.types, self._vectors, self._layers = types, vectors, layers
            self._embedding, self._head, self._norm = embedding, head, norm

        return install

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
