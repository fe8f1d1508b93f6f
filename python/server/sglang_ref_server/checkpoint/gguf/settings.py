"""Translates a GGUF file's metadata into the config.json that its model was converted from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .header import Header, TensorInfo, Unreadable
from .metadata import Metadata

ROPE_FACTORS = "rope_freqs.weight"
# Each GGUF architecture has a model_type and a class.
_FAMILIES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
}
# These limits are far past any real model. Tables of these sizes are built before the weights are.
_MAX_LAYERS = 1024
_MAX_EXPERTS_IN_ALL = 1 << 17
_LAST_TOKEN_POOLING = 3
_GEMMA_27B_LAYERS = 62

ReadFloats = Callable[[TensorInfo], "np.ndarray[Any, Any]"]


def model_settings(header: Header, read_floats: ReadFloats) -> dict[str, Any]:
    """Every key of the architecture is either translated or refused."""
    general = Metadata(header.metadata, "general")
    general.expect("type", "model")
    if (family := general.get("architecture", str)) not in _FAMILIES:
        raise Unreadable(
            f"the GGUF architecture {family!r:.80} is not served; {', '.join(_FAMILIES)} are"
        )
    keys = Metadata(header.metadata, family)
    config = _common(keys, header)
    config["model_type"], class_name = _FAMILIES[family]
    config["architectures"] = [class_name]
    config["rope_parameters"] = rope = _rope(keys)
    if factors := header.tensors.get(ROPE_FACTORS):
        if rope["rope_type"] != "default" or factors.shape != (config["head_dim"] // 2,):
            raise Unreadable(f"{ROPE_FACTORS} does not fit the other settings of RoPE")
        rope |= _llama3_rope(rope["rope_theta"], read_floats(factors))
    if family == "gemma3":
        config |= _gemma3(keys, config)
    elif family == "qwen3moe" or (family == "llama" and keys.get("expert_count", int, 0)):
        config |= _experts(keys, config)
    else:
        keys.expect("expert_used_count", 0)
    if keys.unread:
        raise keys.error(min(keys.unread), "is a setting that is not served")
    return config


def _common(keys: Metadata, header: Header) -> dict[str, Any]:
    hidden_size, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden_size // heads)
    keys.expect("attention.value_length", head_dim)
    keys.expect("rope.dimension_count", head_dim)
    keys.expect("attention.causal", True)
    keys.expect("pooling_type", _LAST_TOKEN_POOLING)
    keys.unread.discard("vocab_size")  # The embedding's own size counts.
    if "token_embd.weight" not in header.tensors:
        raise Unreadable("it lacks the tensor token_embd.weight")
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count", maximum=_MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
    }


def _rope(keys: Metadata) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": keys.number("rope.freq_base", 10000.0)}
    keys.unread.discard("rope.scaling.finetuned")  # It only tells how the model was trained.
    keys.expect("rope.scaling.type", "none", "linear", "yarn")
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    if kind == "none" or factor == 1:
        return rope | {"rope_type": "default"}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = trained
        rope["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", 1.0)
    return rope | {"rope_type": kind, "factor": factor}


def _llama3_rope(theta: float, factors: "np.ndarray[Any, Any]") -> dict[str, Any]:
    """GGUF keeps only the result of Llama 3's scaling: a divisor for each frequency."""
    low, high, trained, factor = 1.0, 4.0, 8192, float(factors.max())
    turns = trained / (2 * np.pi * theta ** (np.arange(len(factors)) / len(factors)))
    kept = ((turns - low) / (high - low)).clip(0, 1)
    if not 1 <= factor < np.inf or not np.allclose(factors, 1 / ((1 - kept) / factor + kept), 1e-4):
        raise Unreadable(f"{ROPE_FACTORS} is served only if it holds Llama 3's scaling")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": trained,
    }


def _experts(keys: Metadata, config: dict[str, Any]) -> dict[str, Any]:
    count = keys.count("expert_count", maximum=_MAX_EXPERTS_IN_ALL // config["num_hidden_layers"])
    used = {"num_experts_per_tok": keys.count("expert_used_count", maximum=count)}
    if config["model_type"] == "llama":
        mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return used | mixtral | {"num_local_experts": count}
    size = keys.count("expert_feed_forward_length")
    return used | {"num_experts": count, "moe_intermediate_size": size, "norm_topk_prob": True}


def _gemma3(keys: Metadata, config: dict[str, Any]) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    slides = "attention.sliding_window" in keys
    period = keys.count("attention.sliding_window_pattern", 6) if slides else 1
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    # The file does not state the scale of attention, so llama.cpp too goes by the depth.
    width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "sliding_window": keys.count("attention.sliding_window", config["max_position_embeddings"]),
        "layer_types": [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(layers)
        ],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "query_pre_attn_scalar": width if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }
