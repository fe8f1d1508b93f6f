"""The shape of a Llama-family model, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .rope import Rope, parse_rope
from .settings import OtherArchitecture, Settings

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# These limits are far past any real model. They exist because tables of these sizes are built
# before the weights are checked.
_MAX_LAYERS = _MAX_HEAD_DIM = 4096

# Each model_type has its class, and transformers' defaults for keys that a file leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}),
}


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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_values(self) -> int:
        """The number of values that the KV pool keeps for each token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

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
            "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
            "down": ["mlp.down_proj"],
        }
        prefix = f"model.layers.{layer}."
        return {key: [prefix + member for member in members] for key, members in modules.items()}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """List every tensor that a checkpoint must have, by its Hugging Face name."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", queries, hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.output_bias),
            ("mlp.gate_proj", mlp, hidden, self.mlp_bias),
            ("mlp.up_proj", mlp, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, mlp, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes = {
            f"model.layers.{index}.{name}": shape
            for index in range(self.layers)
            for name, shape in layer.items()
        }
        shapes[EMBEDDING] = (self.vocab_size, hidden)
        shapes["model.norm.weight"] = (hidden,)
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab_size, hidden)
        return shapes

    def lora_targets(self) -> dict[str, tuple[int, int]]:
        return {
            name.removesuffix(".weight"): (shape[0], shape[1])
            for name, shape in self.tensor_shapes().items()
            if name.endswith("_proj.weight")
        }


def parse_architecture(values: Mapping[str, Any]) -> Architecture:
    family = _family(values)
    config = Settings({**_FAMILIES[family][1], **values})
    if not config.get("is_causal", True):
        raise config.error("is_causal", "is not true", OtherArchitecture)
    for key in ("per_layer_config", "configuration_files"):
        if config.get(key):
            raise config.error(key, "is set", OtherArchitecture)
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.error("hidden_act", "is not silu", OtherArchitecture)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
    head_dim = config.count("head_dim", hidden_size // heads, maximum=_MAX_HEAD_DIM)
    if head_dim % 2:
        raise config.error("head_dim", "must be even")
    max_positions = config.count("max_position_embeddings", minimum=2)
    rope = parse_rope(config, head_dim, max_positions)
    attention_bias = family in ("llama", "qwen3") and config.flag("attention_bias")
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(family, config),
        max_positions=max(max_positions, rope.stretched_positions),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=config.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.flag("mlp_bias"),
        qk_norm=family == "qwen3",
    )


def _family(values: Mapping[str, Any]) -> str:
    family, classes = values.get("model_type"), values.get("architectures")
    known = isinstance(family, str) and family in _FAMILIES
    if known and classes in (None, [], [_FAMILIES[str(family)][0]]):
        return str(family)
    raise OtherArchitecture(
        f"config.json has model_type {family!r:.80} and architectures {classes!r:.80}"
    )


def _windows(family: str, config: Settings) -> tuple[int | None, ...]:
    layers = config.count("num_hidden_layers", maximum=_MAX_LAYERS)
    slides = family == "mistral" or (family != "llama" and config.flag("use_sliding_window"))
    if not slides or config.get("sliding_window") is None:
        return (None,) * layers
    window = config.count("sliding_window")
    first = 0 if family == "mistral" else config.count("max_window_layers", 28, minimum=0)
    kinds = config.get("layer_types")
    if kinds is None:
        return tuple(window if layer >= first else None for layer in range(layers))
    allowed = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in allowed for k in kinds):
        raise config.error("layer_types", f"must list {' or '.join(allowed)} for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
