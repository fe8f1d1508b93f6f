"""Small random checkpoints that our own forward pass does not run, and adapters for any model."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sglang_ref_server.checkpoint.tiny import tokenizer
from tests.support.checkpoints import VOCAB_SIZE, WINDOW, scaled

_IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 257, "eos_token_id": 258, "pad_token_id": 256}
_SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = _SMALL | {"intermediate_size": 72, "max_position_embeddings": 512}
_GROUPED = _WIDE | {"num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
_SLIDING = {"head_dim": 16, "sliding_window": WINDOW}
CAUSAL = {
    "gpt2": _SMALL,
    "gemma2": _GROUPED | _SLIDING | _CAPS,
    "gemma3_text": _GROUPED
    | _SLIDING
    | _CAPS
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi": _WIDE,
    "phi3": _GROUPED | {"original_max_position_embeddings": 256, "rope_parameters": _LONG},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen2_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "gpt_oss": _GROUPED | _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _WIDE | _LATENT | {"num_key_value_heads": 4, "v_head_dim": 12},
    "bloom": _SMALL,
    "opt": _SMALL | {"ffn_dim": 72, "word_embed_proj_dim": 48},
    "gptj": _SMALL | {"rotary_dim": 4},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "llama": _GROUPED | {"hidden_act": "gelu"},
}
_VISION = _SMALL | {"intermediate_size": 72, "image_size": 32, "patch_size": 8}
_TEXT = _GROUPED | _IDS | {"model_type": "llama", "vocab_size": 320}


def save(model, folder, words=None):
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(scaled(key, noise) if weight.dim() == 2 else _other(key, noise))
    model.save_pretrained(folder)
    for name, text in ({} if words else tokenizer.files()).items():
        (folder / name).write_bytes(text.encode())
    return folder


def _other(key, noise):
    if noise.dim() > 2:
        return noise / noise[0].numel() ** 0.25 / 3
    return 1 + 0.3 * noise if key.endswith("weight") else 0.3 * noise


def write_causal(kind, folder, loader=AutoModelForCausalLM, **extra):
    config = AutoConfig.for_model(kind, **CAUSAL[kind] | _IDS | extra)
    return save(loader.from_config(config), folder)


def write_vision(kind, folder):
    for name, text in tokenizer.files().items():
        (folder / name).write_bytes(text.encode())
    words = AutoTokenizer.from_pretrained(folder)
    if kind == "llava":
        words.add_special_tokens({"additional_special_tokens": ["<image>"]})
        side = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(**side),
            words,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        )
        settings = {"vision_config": _VISION | {"model_type": "clip_vision_model"}}
    else:
        side = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        pictures = transformers.Idefics3ImageProcessorPil(**side)
        processor = transformers.Idefics3Processor(pictures, words, image_seq_len=4)
        settings = {"vision_config": _VISION, "scale_factor": 2, "pad_token_id": 256}
    processor.save_pretrained(folder)
    image_token_id = words.convert_tokens_to_ids("<image>")
    config = AutoConfig.for_model(
        kind, text_config=dict(_TEXT), image_token_id=image_token_id, **settings
    )
    return save(transformers.AutoModelForImageTextToText.from_config(config), folder, words)


def write_adapter(base, folder, seed=0, **settings):
    import peft

    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def trained(folder, target, seed=1, dtype=torch.float32):
    """Saves the folder's model with every weight moved, and returns its state."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(target)
    return model.state_dict()
