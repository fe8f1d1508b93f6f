"""The forward pass of Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass

from torch import Tensor

from .architecture import EMBEDDING, HEAD, Architecture
from .batch import Batch
from .ops import KvCache, Linear, Ops
from .weights import Weights


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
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
        attention = cache.attention(batch, rope_table)
        hidden = self._embedding.lookup(batch.token_ids)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(ops.rms_norm(hidden, layer.attention_norm, eps))
            queries = attention.rotate_and_store(index, qkv, layer.qk_norms, eps)
            hidden = layer.output(attention.attend(index, queries, layer.window), add_to=hidden)
            gate_up = layer.gate_up(ops.rms_norm(hidden, layer.mlp_norm, eps))
            hidden = layer.down(ops.silu_gate(gate_up), add_to=hidden)
        return ops.rms_norm(hidden, self._norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        prefix = f"model.layers.{index}"

        def vector(name: str) -> Tensor:
            return self._ops.vector(weights.read(f"{prefix}.{name}.weight"))

        def linear(*names: str) -> Linear:
            """One matrix product for projections that share their input."""
            parts = [weights.read(f"{prefix}.{name}.weight") for name in names]
            biases = [f"{prefix}.{name}.bias" for name in names]
            return self._ops.linear(parts, [weights.read(n) for n in biases if n in weights])

        qk_norms = None
        if self._architecture.qk_norm:
            qk_norms = (vector("self_attn.q_norm"), vector("self_attn.k_norm"))
        return Layer(
            attention_norm=vector("input_layernorm"),
            qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            qk_norms=qk_norms,
            output=linear("self_attn.o_proj"),
            mlp_norm=vector("post_attention_layernorm"),
            gate_up=linear("mlp.gate_proj", "mlp.up_proj"),
            down=linear("mlp.down_proj"),
            window=self._architecture.windows[index],
        )
