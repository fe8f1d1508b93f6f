"""One recipe that makes a tiny model of any causal architecture, by the names of its settings."""

import copy
import dataclasses
import itertools
import re

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from tests.support import zoo

_MOST_PARAMETERS = 30_000_000
_DEPTH = re.compile(r"(num_hidden|num|n|decoder|num_decoder|encoder|num_encoder)_layers|n_layer")
_KV_HEADS = re.compile(r"(swa_)?num_(key_value|kv)_heads|kv_n_heads")
# The first pattern that matches a whole name gives that setting's value. Windows are short, so that
# the survey's prompts go past them.
_SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": zoo.VOCAB_SIZE,
    r"(backbone_|out_)?hidden_size|d_model|n_embd|emb_dim|embedding_dim|lru_width": 64,
    r"word_embed_proj_dim|ple_embed_dim|(input_|output_)?embedding_size|.*_embed_dim": 64,
    r"mamba_d_ssm|hidden_size_global": 128,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 96,
    r"feed_forward_size|prompt_mid_dim": 96,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_n_heads": 16,  # With few, scores tie at zero and the choice is arbitrary.
    r"linear_num_key_heads|n_mamba_heads|n_groups?|o_groups|index_num_heads|attn_layer_period": 2,
    r".*attention_heads|(linear_)?num_(value_)?heads|n_heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"(?!attention_).*head_dim|(mamba_)?d_head|dim_head|d_kv|kv_channels|attention_head_size": 16,
    r".*rank|(ssm_)?state_size|mamba_d_state|router_hidden_size|query_pre_attn_scalar": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"num_experts_per_tok|moe_(k|topk|top_k)|top_k_experts|num_kv_shared_layers": 2,
    r"topk_group|n_shared_experts|depth|first_k_dense_replace|attn_layer_offset": 1,
    r"sliding_window(_size)?|(attention_)?window_size|local_attention|.*chunk_size": 16,
    r"indexer_kv_heads": 1,
    r"index_topk|indexer_budget|index_num_local_tokens": 16,
    r"index_block_size|index_topk_blocks|index_compression|indexer_compress_ratio": 4,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 512,
}
# A family's defaults leave these unset, though its models need them.
_NEEDED = re.compile(
    r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok|topk_group|n_group"
    r"|indexer_.*"
)
_SWITCHES = {"is_decoder": True, "causal": True, "clip_qkv": 8.0, "default_language": "en_XX"}


@dataclasses.dataclass(frozen=True)
class Attempt:
    """The choices on which families disagree."""

    rounds: int  # Each kind of layer comes so often. Some need it twice, or their full depth.
    kv_heads: int
    heads: int  # Some tie their heads to a width of twice the hidden size.
    keeps_head_size: bool  # Some split a head into rotary sections of fixed sizes.


_ATTEMPTS = [
    Attempt(rounds, kv_heads, heads, keeps)
    for keeps, heads, rounds, kv_heads in itertools.product(
        (False, True), (4, 8), (1, 2, 1000), (2, 4)
    )
]


class DoesNotShrink(Exception):
    """No attempt gave a small model that transformers itself can run."""


def write_shrunk(kind, folder):
    """Write a checkpoint, and return it as transformers loads it."""
    config_class, errors = CONFIG_MAPPING[kind], []
    # A family that sees is published with its tower, so that form comes first.
    autos = [AutoModelForImageTextToText] * (config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for auto, attempt in itertools.product([*autos, AutoModelForCausalLM], _ATTEMPTS):
        try:
            return _write(auto, config_class, _settings(config_class(), attempt), folder)
        except Exception as error:  # transformers raises every kind.
            errors.append(f"{type(error).__name__}: {error}")
    raise DoesNotShrink(errors[0]) from Exception("\n".join(dict.fromkeys(errors)))


def _write(auto, config_class, settings, folder):
    with torch.device("meta"):
        count = auto.from_config(config_class(**copy.deepcopy(settings))).num_parameters()
    if count > _MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters remain")
    torch.manual_seed(0)
    zoo.write(zoo.randomise(auto.from_config(config_class(**settings))), folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = auto.from_pretrained(folder, **options).requires_grad_(False)
    logits = model(input_ids=torch.arange(40)[None], use_cache=False).logits[0, :, :256]
    if not (logits.isfinite().all() and logits.log_softmax(1).std(dim=0).mean() > 0.02):
        raise ValueError("its output does not vary")
    return model


def _settings(default, attempt):
    """What to give a configuration's class. It derives the rest, as it would for a real model."""
    fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: vars(default).get(default.attribute_map.get(name, name)) for name in fields}
    old_depth = next((v for name, v in values.items() if _DEPTH.fullmatch(name) and v), 0)
    layouts = {name: v for name, v in values.items() if isinstance(v, list) and len(v) == old_depth}
    depth = min(_least_depth(layouts) * attempt.rounds, old_depth)
    settings = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = type(value)(**_settings(value, attempt))
        elif _DEPTH.fullmatch(name) and value:
            settings[name] = min(depth, value)
        elif name in _SWITCHES:
            settings[name] = _SWITCHES[name]
        elif mixed := _mixed(name, value, fields):
            settings[name] = mixed
        elif re.search(r"token_(id|index)$", name) and value is not None:
            settings[name] = zoo.IDS.get(name, 300 + len(settings) % 20)
        elif name == "num_experts_per_tok" and value == 1:
            settings[name] = 1
        elif size := _size(name, attempt):
            if name in layouts:
                settings[name] = [size] * depth
            elif (type(value) is int and value > 0) or (value is None and _NEEDED.fullmatch(name)):
                settings[name] = size
        elif name in layouts and fields[name] is not None:
            settings[name] = value[:depth]
    return settings


def _mixed(name, value, fields):
    """Some hybrids have only one kind of layer by default."""
    if name in ("attn_layer_indices", "full_attn_idxs"):
        return [1, 3]
    if name == "layer_types" and value is None and "conv_L_cache" in fields:
        return ["conv", "full_attention"] * 2
    if name == "layer_types" and set(value or ()) == {"linear_attention"}:
        return ["linear_attention", "full_attention"] * 2
    return None


def _least_depth(layouts):
    """Every kind of layer is kept."""
    kinds = [each for each in layouts.values() if each and isinstance(each[0], str)]
    return max([4, *(each.index(kind) + 1 for each in kinds for kind in set(each))])


def _size(name, attempt):
    if _KV_HEADS.fullmatch(name):
        return attempt.kv_heads
    if name == "num_heads":
        return attempt.heads
    if attempt.keeps_head_size and name.endswith("head_dim"):
        return None
    return next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), None)
