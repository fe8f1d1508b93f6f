"""Writes a Hugging Face checkpoint as GGUF, in llama.cpp's conventions. The tests use it too."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import torch

_FAMILIES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def write_gguf(
    path: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    ggml_type: str = "F16",
    tokenizer_folder: Path | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    tensors_per_file: int = 0,
) -> Path:
    """Matrices get `ggml_type`. A tokenizer must be byte-level, and split text as SmolLM2 does."""
    family = _FAMILIES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_per_file)
    writer.add_name(path.stem)
    values = {f"{family}.{key}": value for key, value in _settings(config).items() if value}
    if tokenizer_folder:
        values |= _vocabulary(tokenizer_folder, config["vocab_size"])
    for key, value in {"tokenizer.ggml.model": "no_vocab", **values, **(metadata or {})}.items():
        is_count = type(value) is int
        kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, weight in _converted(family, config, tensors):
        is_matrix = weight.dim() > 1 and "ffn_gate_inp" not in name
        stored = gguf.GGMLQuantizationType[ggml_type if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_dim(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config
    rope = rope.get("full_attention", rope)
    scales = rope.get("rope_type") in ("linear", "yarn")
    return {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": _head_dim(config),
        "rope.scaling.type": scales and rope["rope_type"],
        "rope.scaling.factor": scales and float(rope["factor"]),
        "rope.scaling.original_context_length": scales
        and rope.get("original_max_position_embeddings"),
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }


def _vocabulary(folder: Path, size: int) -> dict[str, Any]:
    content = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    rows = [(f"[PAD{id_}]", gguf.TokenType.UNUSED) for id_ in range(size)]
    for token, id_ in content["model"]["vocab"].items():
        rows[id_] = token, gguf.TokenType.NORMAL
    for added in content["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        rows[added["id"]] = added["content"], kind
    tokens, merges = [token for token, _ in rows], content["model"]["merges"]
    values = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [int(kind) for _, kind in rows],
        "merges": [each if isinstance(each, str) else " ".join(each) for each in merges],
        "add_bos_token": False,
    }
    for role, key in {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}.items():
        if token := settings.get(f"{role}_token"):
            values[f"{key}_token_id"] = tokens.index(token)
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings["chat_template"]
    named = {f"tokenizer.ggml.{key}": value for key, value in values.items() if value != []}
    return named | {"tokenizer.chat_template": template}


def _converted(
    family: str, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weight in tensors.items():
        if expert := _EXPERT.search(name):
            if expert[1] != "0":
                continue
            count = _settings(config)["expert_count"]
            weight = torch.stack([tensors[_EXPERT.sub(f".{n}", name)] for n in range(count)])
            name = _EXPERT.sub("", name)
        elif family == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbouring dimensions, not the two halves of a head.
            halves = weight.unflatten(0, (-1, 2, _head_dim(config) // 2))
            weight = halves.transpose(1, 2).reshape(weight.shape)
        elif family == "gemma3" and name.endswith("norm.weight"):
            weight = weight.float() + 1
        yield names.get_name(name, try_suffixes=[".weight", ".bias"]) or name, weight.detach()
