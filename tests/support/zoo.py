"""Tiny random checkpoints of the model families that people use now."""

import atexit
import copy
import functools
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sglang_ref_server.checkpoint.tiny import tokenizer

VOCAB_SIZE = 320  # The ids past the tiny tokenizer's are free for image tokens.
IDS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
BASE = IDS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
HEADS = BASE | {"head_dim": 16}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = BASE | _ROUTED | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "kv_lora_rank": 16}
_LATENT |= {"q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE}
_LLAMA4 = HEADS | {"intermediate_size_mlp": 128, "num_local_experts": 4, "attention_chunk_size": 16}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_PROJECTOR = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32}
_TOWER |= {"num_heads": 2, "out_hidden_size": 64}
_MARKS = {"image_token_id": 300, "video_token_id": 301}
_MARKS |= {"vision_start_token_id": 302, "vision_end_token_id": 303}

# Each model_type has the settings that transformers' configuration class is given.
FAMILIES = {
    "qwen3": HEADS,
    "qwen3_moe": HEADS | _ROUTED | {"num_experts": 4},
    "qwen3_next": HEADS
    | _LINEAR
    | _ROUTED
    | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_5": _MARKS | {"text_config": HEADS | _LINEAR, "vision_config": _TOWER},
    "gemma3": {
        "text_config": HEADS | _WINDOWS | {"query_pre_attn_scalar": 16},
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 4,
        "image_token_index": 300,
        "boi_token_index": 301,
        "eoi_token_index": 302,
    },
    "gemma4_text": HEADS | _WINDOWS | _PER_LAYER | {"global_head_dim": 32},
    "gpt_oss": HEADS
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
    | {"max_position_embeddings": 131072},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 16, "index_head_dim": 16, "index_n_heads": 16},
    "llama4_text": _LLAMA4,
    "llama4": {
        "text_config": _LLAMA4,
        "vision_config": _SIGLIP | _PROJECTOR | {"intermediate_size": 128},
    },
    "glm4_moe": HEADS | _ROUTED | {"n_routed_experts": 4},
    "phi3": BASE,
    "lfm2": BASE | {"layer_types": ["conv", "full_attention"] * 2},
    "qwen2_5_vl": _MARKS
    | {"text_config": BASE | {"rope_parameters": _MROPE}}
    | {"vision_config": _TOWER | {"fullatt_block_indexes": [0]}},
    "qwen3_vl": _MARKS
    | {"text_config": HEADS | {"rope_parameters": _MROPE}}
    | {"vision_config": _TOWER | {"deepstack_visual_indexes": [0]}},
    "mamba2": IDS
    | {"hidden_size": 64, "num_hidden_layers": 4, "num_heads": 8, "head_dim": 16}
    | {"state_size": 16, "n_groups": 2, "chunk_size": 16},
    "nemotron_h": {key: value for key, value in HEADS.items() if key != "num_hidden_layers"}
    | _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    | {"chunk_size": 16, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
    "granitemoehybrid": BASE
    | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "shared_intermediate_size": 32}
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.25},
}
HYBRIDS = ("qwen3_next", "qwen3_5", "lfm2", "mamba2", "nemotron_h", "granitemoehybrid")


@functools.cache
def folder(kind):
    """A family's checkpoint, written once in each process. Copy it before changing it."""
    parent = tempfile.mkdtemp(prefix="zoo-")
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    return write(build(kind), Path(parent, kind))


def build(kind, seed=0, **settings):
    """A model with random weights. `settings` add to its family's, or describe another family."""
    config = AutoConfig.for_model(kind, **copy.deepcopy(FAMILIES.get(kind, {}) | settings))
    wraps = getattr(config, "vision_config", None) is not None
    auto = AutoModelForImageTextToText if wraps else AutoModelForCausalLM
    torch.manual_seed(seed)
    return randomise(auto.from_config(config), seed)


def write(model, path):
    """Save a model with the tiny tokenizer. A processor that is saved later replaces that."""
    model.save_pretrained(path)
    for name, text in tokenizer.files().items():
        (path / name).write_bytes(text.encode())
    return path


def randomise(model, seed=0):
    """Give every weight a say. With transformers' own, a wrong model would pass for a right one."""
    model = model.float().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.copy_(_drawn(name, weight, torch.randn(weight.shape, generator=generator)))
    if (head := model.get_output_embeddings()) is not None:
        # No answer then holds an image token, which a single pass could not read back.
        head.weight[256:] *= 0.1
    return model


def _drawn(name, initial, noise):
    if name.endswith("A_log"):  # Recurrent state must fade slowly, or losing it would not show.
        return 0.5 * noise - 3
    if name.endswith("dt_bias"):
        return 0.3 * noise
    if noise.squeeze().dim() < 2 or "norm" in name.rpartition(".")[0].rpartition(".")[2]:
        return initial + 0.3 * noise
    inputs = noise[0].numel() if noise.dim() > 3 else noise.shape[-1]
    # An embedding that is also the head must be weak, or each token would predict itself.
    return noise / inputs**0.5 * (0.6 if "embed" in name else 1.2)
