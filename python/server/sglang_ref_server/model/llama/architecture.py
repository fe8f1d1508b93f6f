"""The shape of a model that our own forward pass runs, and the names of its tensors."""

from dataclasses import dataclass
from typing import Literal

from .rope import Rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FINAL_NORM = "model.norm.weight"


@dataclass(frozen=True, slots=True, kw_only=True)
class Mixture:
    """The experts that some layers have in place of one MLP."""

    layers: tuple[int, ...]
    experts: int
    top_k: int
    expert_size: int
    renormalises: bool  # If set, the shares of the chosen experts add up to 1.


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # In each layer a token sees this many positions, itself included. None means all.
    windows: tuple[int | None, ...]
    max_positions: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    activation: Literal["silu", "gelu"] = "silu"
    post_norms: bool = False  # If set, the results of attention and of the MLP are normed too.
    norm_offset: float = 0.0  # A norm multiplies by its weight plus this.
    embedding_scale: float = 1.0
    query_scale: float = 1.0  # Scores are multiplied by this, beside the usual 1 / sqrt(head_dim).
    local_rope: Rope | None = None  # If set, the layers with a window use it in place of `rope`.
    mixture: Mixture | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_values(self) -> int:
        """The number of values that the KV pool keeps for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def expert_count(self, layer: int) -> int:
        return self.mixture.experts if self.mixture and layer in self.mixture.layers else 0

    def norms(self, layer: int) -> dict[str, str]:
        """Name a layer's norm weights, each under what it norms: mostly a product's input.

        Those under "output" and "down" norm the results of these products.
        """
        modules = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}
        if self.post_norms:
            modules["output"] = "post_attention_layernorm"
            modules["gate_up"] = "pre_feedforward_layernorm"
            modules["down"] = "post_feedforward_layernorm"
        if self.qk_norm:
            modules |= {"queries": "self_attn.q_norm", "keys": "self_attn.k_norm"}
        return {key: f"model.layers.{layer}.{module}.weight" for key, module in modules.items()}

    def products(self, layer: int) -> dict[str, list[str]]:
        """Name a layer's projections. One matrix product serves those that share their input."""
        modules = {
            "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "output": ["self_attn.o_proj"],
        }
        mlps = {"": "mlp"}
        if count := self.expert_count(layer):
            modules["router"] = ["mlp.gate"]
            mlps = {f".{index}": f"mlp.experts.{index}" for index in range(count)}
        for suffix, mlp in mlps.items():
            modules[f"gate_up{suffix}"] = [f"{mlp}.gate_proj", f"{mlp}.up_proj"]
            modules[f"down{suffix}"] = [f"{mlp}.down_proj"]
        prefix = f"model.layers.{layer}."
        return {key: [prefix + member for member in members] for key, members in modules.items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """List every tensor that a checkpoint must have, by its Hugging Face name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(self.layers):
            shapes |= self._layer_shapes(layer)
        shapes[EMBEDDING] = (self.vocab_size, self.hidden_size)
        shapes[FINAL_NORM] = (self.hidden_size,)
        if not self.tied_embeddings:
            shapes[HEAD] = shapes[EMBEDDING]
        return shapes

    def lora_targets(self) -> dict[str, tuple[int, int]]:
        """Experts are left out, because each sees only some of the rows."""
        return {
            name.removesuffix(".weight"): (shape[0], shape[1])
            for name, shape in self.tensor_shapes().items()
            if name.endswith("_proj.weight") and ".experts." not in name
        }

    def _layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden, experts = self.hidden_size, self.expert_count(layer)
        mlp = self.mixture.expert_size if self.mixture and experts else self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            "q_proj": (queries, hidden, self.qkv_bias),
            "k_proj": (keys, hidden, self.qkv_bias),
            "v_proj": (keys, hidden, self.qkv_bias),
            "o_proj": (hidden, queries, self.output_bias),
            "gate": (experts, hidden, False),
            "gate_proj": (mlp, hidden, self.mlp_bias),
            "up_proj": (mlp, hidden, self.mlp_bias),
            "down_proj": (hidden, mlp, self.mlp_bias),
        }
        shapes: dict[str, tuple[int, ...]] = {
            name: (self.head_dim if key in ("queries", "keys") else hidden,)
            for key, name in self.norms(layer).items()
        }
        for members in self.products(layer).values():
            for member in members:
                outputs, inputs, has_bias = projections[member.rpartition(".")[2]]
                shapes[f"{member}.weight"] = (outputs, inputs)
                if has_bias:
                    shapes[f"{member}.bias"] = (outputs,)
        return shapes
