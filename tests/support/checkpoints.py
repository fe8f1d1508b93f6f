"""Small random checkpoints that transformers writes, one for each thing that a model can vary."""

import json
import random
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_ref_server.checkpoint.source import Source
from sglang_ref_server.checkpoint.tiny import tokenizer

VOCAB_SIZE = 263  # Past the tokenizer's, as in checkpoints that pad their embeddings.
WINDOW = 11
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": tokenizer.SPECIAL_IDS[tokenizer.BOS],
    "eos_token_id": tokenizer.SPECIAL_IDS[tokenizer.EOS],
}


@dataclass(frozen=True)
class Recipe:
    family: str
    config: dict = field(default_factory=dict)  # Given to transformers.
    edits: dict = field(default_factory=dict)  # Made to the config.json that it then writes.
    without: dict = field(default_factory=dict)  # Edits that take the recipe's feature away.
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"


ABSENT = object()  # As an edit, removes the key.
_PLAIN_ROPE = {"rope_scaling": ABSENT, "rope_parameters": {"rope_theta": 500.0}}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = {"original_max_position_embeddings": 128}
_SCALINGS = {
    "linear": ("linear", {"factor": 4.0}),
    "dynamic": ("dynamic", {"factor": 4.0}),
    "llama3": ("llama3", _LLAMA3 | _TRAINED),
    "yarn": ("yarn", {"factor": 4.0, **_TRAINED}),
    "yarn-mscale": ("yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, **_TRAINED}),
    "yarn-tuned": (
        "yarn",
        {"factor": 4.0, "attention_factor": 0.8, "beta_fast": 8.0, "beta_slow": 2.0}
        | {"truncate": False, **_TRAINED},
    ),
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
_SLIDING_FIRST = ["sliding_attention", "full_attention"]
_WIDER = {"sliding_window": WINDOW + 1}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": WINDOW}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
# The published checkpoints have these keys, from before transformers 5.
_GEMMA_OLD = {
    **dict.fromkeys(("rope_parameters", "layer_types", "_sliding_window_pattern"), ABSENT),
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def _rope_recipes():
    for name, (kind, values) in _SCALINGS.items():
        # Dynamic scaling changes nothing inside the context, so its theta is what must be read.
        without = {"rope_theta": 1e4, "rope_parameters": ABSENT, "rope_scaling": ABSENT}
        without = without if kind == "dynamic" else _PLAIN_ROPE
        new = {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}
        yield f"rope-{name}", Recipe("llama", new, without=without)
        # Before transformers 5, theta stood apart, and the earliest files said "type".
        scaling = {"rope_type" if kind == "llama3" else "type": kind, **values}
        old = {"rope_parameters": ABSENT, "rope_theta": 500.0, "rope_scaling": scaling}
        yield f"rope-{name}-old", Recipe("llama", edits=old, without=without)


RECIPES = {
    "llama": Recipe("llama"),
    "llama-tied-bf16": Recipe("llama", {"tie_word_embeddings": True}, dtype=torch.bfloat16),
    "llama-sharded-f16": Recipe("llama", dtype=torch.float16, shard_size="30KB"),
    "llama-biases": Recipe("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-one-kv-head": Recipe("llama", {"num_key_value_heads": 1, "head_dim": 20}),
    "llama-large-eps": Recipe("llama", {"rms_norm_eps": 0.1}, without={"rms_norm_eps": 1e-6}),
    "llama-first-config": Recipe(
        "llama",
        {"num_key_value_heads": 4},
        dict.fromkeys(
            ("num_key_value_heads", "head_dim", "rope_parameters", "attention_bias", "mlp_bias"),
            ABSENT,
        ),
    ),
    "mistral": Recipe("mistral", {"sliding_window": None}),
    "mistral-window": Recipe("mistral", {"sliding_window": WINDOW}, without=_WIDER),
    "mistral-layer-types": Recipe(
        "mistral",
        {"sliding_window": WINDOW},
        {"layer_types": _SLIDING_FIRST},
        without={"layer_types": ABSENT},
    ),
    "qwen2": Recipe("qwen2", {"tie_word_embeddings": True}, dtype=torch.bfloat16),
    "qwen2-window-unused": Recipe(
        "qwen2",
        edits={"sliding_window": WINDOW, "max_window_layers": 0, "layer_types": ABSENT},
        without={"use_sliding_window": True},
    ),
    "qwen2-window-old": Recipe(
        "qwen2",
        {**_SLIDING, "max_window_layers": 1},
        {"layer_types": ABSENT},
        without={"max_window_layers": 0},
    ),
    "qwen3": Recipe("qwen3", {"head_dim": 32}, dtype=torch.bfloat16, shard_size="30KB"),
    "qwen3-biases-window": Recipe(
        "qwen3",
        {"head_dim": 16, "attention_bias": True, **_SLIDING, "layer_types": _SLIDING_FIRST},
        without=_WIDER,
    ),
    "qwen3-moe": Recipe("qwen3_moe", _EXPERTS, without={"norm_topk_prob": True}),
    "qwen3-moe-some-dense": Recipe(
        "qwen3_moe",
        {**_EXPERTS, **_SLIDING, "norm_topk_prob": True, "attention_bias": True, "head_dim": 16}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        without={"norm_topk_prob": False},
        dtype=torch.bfloat16,
    ),
    "gemma3": Recipe(
        "gemma3_text",
        {**_GEMMA, "layer_types": _SLIDING_FIRST, "rope_parameters": _GEMMA_ROPE}
        | {"attention_bias": True, "tie_word_embeddings": True},
        without={"query_pre_attn_scalar": 16},
        dtype=torch.bfloat16,
    ),
    "gemma3-old": Recipe(
        "gemma3_text", _GEMMA, _GEMMA_OLD, without={"rope_local_base_freq": 500.0}
    ),
    "gemma3-defaults": Recipe(
        "gemma3_text",
        {
            "head_dim": 256,
            "num_key_value_heads": 1,
            "num_hidden_layers": 6,
            "sliding_window": WINDOW,
        },
        dict.fromkeys(("head_dim", "query_pre_attn_scalar", *_GEMMA_OLD), ABSENT),
        without=_WIDER,
    ),
    **dict(_rope_recipes()),
}


def write_checkpoint(name, folder):
    recipe = RECIPES[name]
    config = AutoConfig.for_model(recipe.family, **json.loads(json.dumps(_SHAPE | recipe.config)))
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        weight.copy_(scaled(key, torch.randn(weight.shape, generator=generator)))
    model.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.shard_size)
    edit_json(folder / "config.json", recipe.edits)
    for file_name, text in tokenizer.files().items():
        (folder / file_name).write_bytes(text.encode())
    return folder


def edit_json(path, edits):
    values = json.loads(path.read_bytes()) | edits
    path.write_text(json.dumps({key: v for key, v in values.items() if v is not ABSENT}))


def random_prompts(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(VOCAB_SIZE) for _ in range(length)] for length in lengths]


def scaled(key, noise):
    # transformers' own initialisation is so small that a wrong model would pass for a right one.
    if "norm" in key:
        return 1 + 0.3 * noise
    if key.endswith("bias"):
        return 0.5 * noise
    gain = 1.5 if key.split(".")[-2] in ("q_proj", "k_proj", "embed_tokens", "lm_head") else 1
    return gain * noise / noise.shape[-1] ** 0.5


def hub_folder(name):
    """Fetches a model from the hub as the server does."""
    source = Source("--model-path", name)
    source.fetch_config()
    source.fetch_weights()
    source.fetch_tokenizer()
    return source.folder
