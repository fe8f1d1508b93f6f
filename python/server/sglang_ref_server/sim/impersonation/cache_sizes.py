"""What a real model's cache takes for a token and for a sample, from its settings alone."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from ...config import StartupError
from .settings import Settings

_log = logging.getLogger(__name__)

MOST_LAYERS = 1 << 12
# These families keep their cache in ways of their own, which the arithmetic here lacks.
_ESTIMATED = ("deepseek_v4", "longcat_flash", "mimo_v2", "recurrent_gemma")
_STATE_ITEM_BYTES = 4  # Engines keep a recurrent state in float32, whatever the model's type.
_ATTENDS, _RECURS, _BOTH, _NEITHER = "attention", "mamba", "hybrid", "mlp"
# A layer of any kind that is not here attends.
_KINDS = {
    **dict.fromkeys(("mamba", "mamba2", "linear_attention", "conv", "recurrent", "M"), _RECURS),
    **dict.fromkeys(("mlp", "moe", "-", "E"), _NEITHER),
    "hybrid": _BOTH,
}
_UNIFORM = dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), _RECURS) | {"falcon_h1": _BOTH}


class CacheSizes(NamedTuple):
    token_bytes: int
    state_bytes: int


def cache_sizes(text: Settings, item_bytes: int) -> CacheSizes:
    """A layer with a sliding window counts in full, as it does in this server's own pool."""
    if text.model_type.startswith(_ESTIMATED):
        advice = "--max-total-tokens can give the real pool's size"
        _log.warning("the cache of %r is only estimated; %s", text.model_type, advice)
    kinds = layer_kinds(text)
    owners = kinds[: len(kinds) - (text.get("num_kv_shared_layers", most=len(kinds)) or 0)]
    token_bytes = sum(
        _kv_bytes(_of_layer(text, layer), item_bytes)
        for layer, kind in enumerate(owners)
        if kind in (_ATTENDS, _BOTH)
    )
    recurrent = kinds.count(_RECURS) + kinds.count(_BOTH)
    window, state = _state_values(text) if recurrent else (0, 0)
    state_bytes = recurrent * (window * item_bytes + state * _STATE_ITEM_BYTES)
    if not token_bytes + state_bytes:
        raise StartupError("config.json describes no layer that attends or keeps a state")
    return CacheSizes(token_bytes, state_bytes)


def named_layers(text: Settings) -> Sequence[object]:
    """Return the names that the file gives its layers' kinds, if it lists them."""
    pattern = str(text.values.get("hybrid_override_pattern", ""))
    names = text.entries("layers_block_type") or text.entries("layer_types") or pattern
    if len(names) > MOST_LAYERS:
        raise StartupError(f"config.json lists over {MOST_LAYERS} layers")
    return names


def layer_kinds(text: Settings) -> list[str]:
    if (uniform := _UNIFORM.get(text.model_type)) is None and (names := named_layers(text)):
        return [_KINDS.get(str(name), _ATTENDS) for name in names]
    layers = range(text.need("num_hidden_layers", most=MOST_LAYERS))
    attending: Sequence[object] = layers
    if interval := text.get("full_attention_interval"):
        attending = layers[interval - 1 :: interval]
    elif period := text.get("attn_layer_period"):
        attending = layers[text.get("attn_layer_offset") or 0 :: period]
    elif flags := text.entries("attn_type_list"):
        attending = [layer for layer, flag in enumerate(flags) if flag]
    elif counted_from_one := text.section("linear_attn_config").entries("full_attn_layers"):
        attending = [layer for layer in layers if layer + 1 in counted_from_one]
    elif text.model_type == "bamba" or "full_attn_idxs" in text.values:
        attending = text.entries("attn_layer_indices") or text.entries("full_attn_idxs")
    return [uniform or (_ATTENDS if layer in attending else _RECURS) for layer in layers]


def _of_layer(text: Settings, layer: int) -> Settings:
    """Return the settings with those that one layer has for itself."""
    own = text.section("per_layer_config")
    if own.values:
        key = next((key for key in own.values if key.lstrip("0") == str(layer).lstrip("0")), None)
        return text if key is None else text.updated(own.section(key))
    if text.entries("layer_types")[layer : layer + 1] != ["full_attention"]:
        return text
    heads = text.values.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
    wider = {"head_dim": text.get("global_head_dim"), "num_key_value_heads": heads or None}
    return text.updated(Settings(wider))


def _kv_bytes(layer: Settings, item_bytes: int) -> int:
    if rank := layer.get("kv_lora_rank"):  # Latent attention keeps one vector for all heads.
        # SGLang keeps an indexer's key in 8 bits, with a float32 scale for each 128 values.
        index = layer.get("index_head_dim") or 0
        return (rank + (layer.get("qk_rope_head_dim") or 0)) * item_bytes + index + index // 128 * 4
    layer = layer.updated(layer.section("attn_config"))
    heads = layer.need("num_attention_heads")
    if layer.values.get("multi_query") and not layer.values.get("new_decoder_architecture"):
        kv_heads = 1
    elif group := _heads_in_group(layer):
        kv_heads = max(heads // group, 1)
    else:
        kv_heads = layer.get("num_key_value_heads", "num_kv_heads", "num_attention_groups") or heads
    key_width = layer.get("head_dim") or layer.need("hidden_size") // heads
    return kv_heads * (key_width + (layer.get("v_head_dim") or key_width)) * item_bytes


def _heads_in_group(text: Settings) -> int | None:
    """Llama Nemotron states it in its blocks. SGLang gives every layer the same cache."""
    blocks = (Settings(each) for each in text.entries("block_configs") if isinstance(each, dict))
    groups = (block.section("attention").get("n_heads_in_group") for block in blocks)
    return next(filter(None, groups), None)


def _state_values(text: Settings) -> tuple[int, int]:
    """Count the values in a recurrent layer's window of inputs, and in its state."""
    hidden = text.need("hidden_size")
    if length := text.get("conv_L_cache"):
        return hidden * (length - 1), 0
    if heads := text.get("linear_num_value_heads"):  # This is the gated delta rule.
        keys, values = text.need("linear_key_head_dim"), text.need("linear_value_head_dim")
        channels = 2 * keys * text.need("linear_num_key_heads") + heads * values
        return channels * (text.need("linear_conv_kernel_dim") - 1), heads * keys * values
    kimi = text.section("linear_attn_config")
    if heads := text.get("linear_num_heads") or kimi.get("num_heads"):
        width = text.get("linear_head_dim") or kimi.need("head_dim")
        length = text.get("linear_conv_kernel_dim") or kimi.need("short_conv_kernel_size")
        return 3 * heads * width * (length - 1), heads * width * width
    if (size := text.get("mamba_d_state", "ssm_state_size", "state_size")) is None:
        heads = text.need("num_attention_heads")  # Plain linear attention has a matrix a head.
        return 0, heads * (text.get("head_dim") or hidden // heads) ** 2
    if heads := text.get("mamba_num_heads"):
        inner = heads * text.need("mamba_head_dim")
    else:
        inner = text.get("mamba_d_ssm") or hidden * text.need("mamba_expand", "expand")
    channels = inner + 2 * size * (text.get("mamba_n_groups", "n_groups", "mamba_ngroups") or 0)
    return channels * (text.need("mamba_d_conv", "conv_kernel") - 1), inner * size
