"""The forward pass of Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE and Gemma 3."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ...cancellation import stop_if_cancelled
from ...engine.runner import Span
from ..batch import Batch
from ..inserts import apply_inserts
from ..lora import Pairs, adapter_runs
from ..ops import Embedding, Expert, KvCache, Linear, Ops, q8
from ..updates.hot_swap import WeightSource
from .architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture
from .layer import AdapterProducts, Layer, LayerPass

_Part = TypeVar("_Part", bound=Linear | Embedding)


class Transformer:
    """Stores the weights in the layout that the ops prefer, and computes the forward pass.

    `read` gives a weight back exactly as it was loaded, although projections are fused and packed.
    `LlamaModel` owns it, on the engine's thread.
    """

    def __init__(self, architecture: Architecture, weights: WeightSource, ops: Ops) -> None:
        self._architecture, self._ops = architecture, ops
        self._shapes = architecture.tensor_shapes()
        # For each matrix, these are its layer, its product and all that product's matrices.
        self._homes = {
            f"{member}.weight": (index, product, [f"{each}.weight" for each in members])
            for index in range(architecture.layers)
            for product, members in architecture.products(index).items()
            for member in members
        }
        self.drop()
        self.prepare(weights, is_tied=HEAD not in weights)()

    def drop(self) -> None:
        windows = enumerate(self._architecture.windows)
        self._layers = [Layer(index, window) for index, window in windows]
        self.types: dict[str, torch.dtype] = {}  # Each stored weight arrived in this type.
        # Norms and biases are small, so they are also kept as they arrived.
        self._vectors: dict[str, Tensor] = {}
        self._embedding: Embedding | None = None
        self._head: Linear | None = None
        self._norm: Tensor | None = None

    def prepare(self, weights: WeightSource, *, is_tied: bool) -> Callable[[], bool]:
        """Return a function that puts in use the weights that `weights` has, and keeps the others.

        Nothing changes before it runs, and it needs no memory. A product is either built beside the
        old one, while its source is dropped, or later written over the old one. The function says
        whether every weight has kept its address.
        """
        ops, types, vectors = self._ops, dict(self.types), dict(self._vectors)
        writes: list[Callable[[], object]] = []
        stays_in_place = is_tied == (HEAD not in types)

        def take(name: str) -> Tensor:
            stop_if_cancelled()
            if name not in weights:
                return self.read_as_held(name)
            tensor = weights.read(name) if ops.keeps_q8 else q8.as_floats(weights.read(name))
            types[name] = torch.float32 if q8.is_packed(tensor) else tensor.dtype
            if tensor.dim() == 1:
                vectors[name] = tensor.clone()
            return tensor

        def renewed(old: _Part | None, build: Callable[..., _Part], *names: list[str]) -> _Part:
            nonlocal stays_in_place
            if old is not None and not any(name in weights for each in names for name in each):
                return old
            tensors = [list(map(take, each)) for each in names]
            if old is None or (write := ops.overwriter(old, *tensors)) is None:
                stays_in_place = False
                return build(*tensors)
            writes.append(write)
            return old

        def renewed_norm(old: Tensor | None, name: str, scale: float = 1.0) -> Tensor:
            new = ops.vector((take(name).float() + self._architecture.norm_offset) * scale)
            if old is None:
                return new
            writes.append(partial(old.copy_, new))
            return old

        has_embedding = EMBEDDING in weights  # A source may forget what has been read.
        embedding = renewed(self._embedding, lambda parts: ops.embedding(*parts), [EMBEDDING])
        head = self._head
        if not is_tied:
            head = renewed(head if HEAD in types else None, ops.linear, [HEAD])
        elif has_embedding:
            types.pop(HEAD, None)
            head = embedding.as_linear()
        norm = renewed_norm(self._norm, FINAL_NORM)
        layers = [Layer(old.index, old.window) for old in self._layers]
        for old, layer in zip(self._layers, layers, strict=True):
            for key, name in self._architecture.norms(layer.index).items():
                # RoPE is linear, so the norm before it can scale the queries.
                scale = self._architecture.query_scale if key == "queries" else 1.0
                layer.norms[key] = renewed_norm(old.norms.get(key), name, scale)
            for product, members in self._architecture.products(layer.index).items():
                matrices = [f"{member}.weight" for member in members]
                biases = [f"{member}.bias" for member in members]
                biases = [name for name in biases if name in self._shapes]
                present = old.products.get(product)
                layer.products[product] = renewed(present, ops.linear, matrices, biases)
            if count := self._architecture.expert_count(layer.index):
                made = layer.products
                experts = [Expert(made[f"gate_up.{at}"], made[f"down.{at}"]) for at in range(count)]
                layer.experts = ops.experts(experts)

        def install() -> bool:
            for write in writes:
                write()
            self.types, self._vectors, self._layers = types, vectors, layers
            self._embedding, self._head, self._norm = embedding, head, norm
            return stays_in_place

        return install

    def read(self, name: str) -> Tensor:
        """Return a copy of one weight, on the CPU and in the type that it arrived in."""
        return q8.as_floats(self.read_as_held(name))

    def read_as_held(self, name: str) -> Tensor:
        """Do as `read` does, but leave a packed matrix packed."""
        if name in self._vectors:
            return self._vectors[name].clone()
        if name in (EMBEDDING, HEAD):
            name = name if name in self.types else EMBEDDING
            part, members = self._head if name == HEAD else self._embedding, [name]
        else:
            index, product, members = self._homes[name]
            part = self._layers[index].products[product]
        assert part is not None
        blocks = part.blocks() if isinstance(part, q8.Packer) else None
        whole, dtype = (part.matrix(), self.types[name]) if blocks is None else (blocks, None)
        if len(members) > 1:
            sizes = [self._shapes[each][0] for each in members]
            whole = whole.split_with_sizes(sizes)[members.index(name)]
        return whole.to("cpu", dtype, copy=True)

    def forward(
        self,
        batch: Batch,
        cache: KvCache,
        rope_tables: tuple[Tensor, Tensor | None],
        chosen: list[Tensor],
    ) -> Tensor:
        """Store the batch's KV and return its final hidden states, [tokens, hidden].

        The tables are those of `rope` and `local_rope`. `chosen` gets each sparse layer's choices.
        """
        architecture, ops, eps = self._architecture, self._ops, self._architecture.norm_eps
        parts = LayerPass(architecture, ops, self.prepare_adapters(batch.spans), chosen)
        table, local_table = rope_tables
        attention = cache.attention(batch, table)
        local = attention if local_table is None else cache.attention(batch, local_table)
        assert self._embedding is not None and self._norm is not None
        hidden = self._embedding.lookup(batch.token_ids)
        if architecture.embedding_scale != 1:
            hidden = ops.scale(hidden, architecture.embedding_scale)
        apply_inserts(hidden, batch.spans)
        for layer in self._layers:
            hidden = parts.attend(layer, hidden, local if layer.window else attention)
            rows = batch.read_rows if layer is self._layers[-1] else None
            hidden = parts.mlp(layer, hidden) if rows is None else parts.mlp_of(layer, hidden, rows)
        return ops.rms_norm(hidden, self._norm, eps)

    def prepare_adapters(self, spans: Sequence[Span]) -> list[tuple[slice, AdapterProducts]]:
        return [(rows, each.prepared(self._load_adapter)) for rows, each in adapter_runs(spans)]

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        assert self._head is not None
        logits = self._head(hidden)
        return logits.float() if out is None else out.copy_(logits)

    def _load_adapter(self, pairs: Pairs) -> AdapterProducts:
        targets, products = self._architecture.lora_targets(), {}
        for index in range(len(self._layers)):
            for product, names in self._architecture.products(index).items():
                if downs := [pairs[name][0] for name in names if name in pairs]:
                    ups = [
                        pairs[n][1] if n in pairs else torch.empty(targets[n][0], 0) for n in names
                    ]
                    up = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
                    products[index, product] = self._ops.linear(downs), self._ops.linear([up])
        return products
