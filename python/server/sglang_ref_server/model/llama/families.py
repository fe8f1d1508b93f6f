"""Reads an `Architecture` from config.json, for each family that our own forward pass runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .architecture import Architecture, Mixture
from .rope import parse_gemma_rope, parse_rope
from .settings import OtherArchitecture, Settings

# These limits are far past any real model. They exist because tables of these sizes are built
# before the weights are checked.
_MAX_LAYERS = _MAX_HEAD_DIM = 4096
_MAX_EXPERTS_IN_ALL = 1 << 17

# Each model_type has its class, and transformers' defaults for keys that a file leaves out.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_QWEN_MOE = {
    **_QWEN,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_GEMMA = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
}
_FAMILIES: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _QWEN_MOE),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA),
}


def parse_architecture(values: Mapping[str, Any]) -> Architecture:
    family = _family(values)
    config, is_gemma = Settings({**_FAMILIES[family][1], **values}), family == "gemma3_text"
    _check_support(config, is_gemma)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"must divide the {heads} attention heads")
    head_dim = config.count("head_dim", hidden_size // heads, maximum=_MAX_HEAD_DIM)
    if head_dim % 2:
        raise config.error("head_dim", "must be even")
    max_positions = config.count("max_position_embeddings", minimum=2)
    rope = (parse_gemma_rope if is_gemma else parse_rope)(config, head_dim, max_positions)
    attention_bias = family not in ("mistral", "qwen2") and config.flag("attention_bias")
    layers = config.count("num_hidden_layers", maximum=_MAX_LAYERS)
    architecture = Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_gemma_windows(config, layers) if is_gemma else _windows(family, config, layers),
        max_positions=max(max_positions, rope.stretched_positions),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=config.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.flag("mlp_bias"),
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        mixture=_mixture(config, layers) if family == "qwen3_moe" else None,
    )
    if not is_gemma:
        return architecture
    return dataclasses.replace(
        architecture,
        activation="gelu",
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=hidden_size**0.5,
        query_scale=(head_dim / config.number("query_pre_attn_scalar")) ** 0.5,
        local_rope=parse_gemma_rope(config, head_dim, max_positions, is_local=True),
    )


def _family(values: Mapping[str, Any]) -> str:
    family, classes = values.get("model_type"), values.get("architectures")
    known = isinstance(family, str) and family in _FAMILIES
    if known and classes in (None, [], [_FAMILIES[str(family)][0]]):
        return str(family)
    raise OtherArchitecture(
        f"config.json has model_type {family!r:.80} and architectures {classes!r:.80}"
    )


def _check_support(config: Settings, is_gemma: bool) -> None:
    """Leave to transformers the settings that our pass lacks."""
    if not config.get("is_causal", True):
        raise config.error("is_causal", "is not true", OtherArchitecture)
    lacking = ["per_layer_config", "configuration_files"]
    key, activations = "hidden_act", ["silu", "swish"]
    if is_gemma:
        lacking += ["attn_logit_softcapping", "final_logit_softcapping"]
        lacking += ["use_bidirectional_attention"]
        key, activations = "hidden_activation", ["gelu_pytorch_tanh"]
    for name in lacking:
        if config.get(name):
            raise config.error(name, "is set", OtherArchitecture)
    if config.get(key, activations[0]) not in activations:
        raise config.error(key, f"is not {activations[0]}", OtherArchitecture)


def _windows(family: str, config: Settings, layers: int) -> tuple[int | None, ...]:
    slides = family == "mistral" or (family != "llama" and config.flag("use_sliding_window"))
    if not slides or config.get("sliding_window") is None:
        return (None,) * layers
    window = config.count("sliding_window")
    if family == "qwen3_moe":  # transformers gives all its layers the same mask.
        if config.get("layer_types") is not None:
            raise config.error("layer_types", "is set", OtherArchitecture)
        return (window,) * layers
    first = 0 if family == "mistral" else config.count("max_window_layers", 28, minimum=0)
    return _as_listed(config, window, [layer >= first for layer in range(layers)])


def _gemma_windows(config: Settings, layers: int) -> tuple[int | None, ...]:
    if config.get("sliding_window") is None:
        raise config.error("sliding_window", "is not set", OtherArchitecture)
    period = 1 if config.get("layer_types") else config.count("sliding_window_pattern", 6)
    slides = [(layer + 1) % period > 0 for layer in range(layers)]
    return _as_listed(config, config.count("sliding_window"), slides)


def _as_listed(config: Settings, window: int, slides: list[bool]) -> tuple[int | None, ...]:
    """Give the window to the layers that slide. `layer_types`, if it is there, says which do."""
    if (kinds := config.get("layer_types")) is not None:
        allowed = ("full_attention", "sliding_attention")
        is_whole = isinstance(kinds, list) and len(kinds) == len(slides)
        if not is_whole or any(kind not in allowed for kind in kinds):
            raise config.error("layer_types", f"must list {' or '.join(allowed)} for each layer")
        slides = [kind == "sliding_attention" for kind in kinds]
    return tuple(window if each else None for each in slides)


def _mixture(config: Settings, layers: int) -> Mixture | None:
    key = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    experts = config.count(key, minimum=0, maximum=_MAX_EXPERTS_IN_ALL // layers)
    dense, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1)
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise config.error("mlp_only_layers", "must list integers")
    sparse = sorted(set(range(step - 1, layers, step)).difference(dense))
    if not (experts and sparse):
        return None
    return Mixture(
        layers=tuple(sparse),
        experts=experts,
        top_k=config.count("num_experts_per_tok", maximum=experts),
        expert_size=config.count("moe_intermediate_size"),
        renormalises=config.flag("norm_topk_prob"),
    )
