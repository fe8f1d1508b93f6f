"""Gives a GGUF file's tensors the names that they have in a Hugging Face checkpoint."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from .header import TensorInfo, Unreadable
from .settings import ROPE_FACTORS

_Shape = tuple[int, ...]
_EXPERT = "{expert}"


@dataclasses.dataclass(frozen=True, slots=True)
class Placed:
    """A tensor of the file, and what llama.cpp's converter did to it."""

    info: TensorInfo
    # In each of so many heads, the rows that RoPE pairs were made neighbours.
    interleaved_heads: int = 0
    is_one_more: bool = False  # Gemma's norms are stored with the 1 that the model adds.


def place_tensors(
    tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
) -> dict[str, Placed]:
    """Check that the file has just the tensors that its settings imply, each in its shape."""
    kind = config["model_type"]
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    left, placed = set(tensors) - {ROPE_FACTORS}, {}
    for stored, name, shape in _expected(config):
        if (info := tensors.get(stored)) is None:
            raise Unreadable(f"it lacks the tensor {stored}")
        if info.shape != shape:
            raise Unreadable(f"{stored} has shape {info.shape}, but the metadata implies {shape}")
        left.remove(stored)
        if _EXPERT in name:
            size = info.size // shape[0]
            for expert in range(shape[0]):
                offset = info.offset + expert * size
                part = dataclasses.replace(info, offset=offset, size=size, shape=shape[1:])
                placed[name.format(expert=expert)] = Placed(part)
        else:
            placed[name] = Placed(
                info,
                heads.get(stored.split(".")[-2], 0) if kind in ("llama", "mixtral") else 0,
                kind == "gemma3_text" and name.endswith("norm.weight"),
            )
    if left:
        raise Unreadable(f"it has the tensor {min(left)!r:.80}, which a {kind} model does not use")
    return placed


def _expected(config: Mapping[str, Any]) -> Iterator[tuple[str, str, _Shape]]:
    """Yield each tensor's name in the file, its name for us, and its shape."""
    table = (config["vocab_size"], config["hidden_size"])
    yield "token_embd.weight", "model.embed_tokens.weight", table
    yield "output_norm.weight", "model.norm.weight", table[1:]
    if not config["tie_word_embeddings"]:
        yield "output.weight", "lm_head.weight", table
    for layer in range(config["num_hidden_layers"]):
        for part in (_norms, _attention, _feed_forward):
            for stored, name, shape, has_bias in part(config):
                stored, name = f"blk.{layer}.{stored}", f"model.layers.{layer}.{name}"
                yield f"{stored}.weight", f"{name}.weight", shape
                if has_bias:
                    yield f"{stored}.bias", f"{name}.bias", shape[:1]


def _norms(config: Mapping[str, Any]) -> Iterator[tuple[str, str, _Shape, bool]]:
    kind = config["model_type"]
    names = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    if kind == "gemma3_text":
        names["post_attention_norm"] = "post_attention_layernorm"
        names["ffn_norm"] = "pre_feedforward_layernorm"
        names["post_ffw_norm"] = "post_feedforward_layernorm"
    for stored, name in names.items():
        yield stored, name, (config["hidden_size"],), False
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield "attn_q_norm", "self_attn.q_norm", (config["head_dim"],), False
        yield "attn_k_norm", "self_attn.k_norm", (config["head_dim"],), False


def _attention(config: Mapping[str, Any]) -> Iterator[tuple[str, str, _Shape, bool]]:
    kind, hidden = config["model_type"], config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    has_bias = config["attention_bias"] and kind not in ("qwen2", "mixtral")
    for letter, rows in (("q", queries), ("k", keys), ("v", keys)):
        shape = (rows, hidden)
        yield f"attn_{letter}", f"self_attn.{letter}_proj", shape, has_bias or kind == "qwen2"
    yield "attn_output", "self_attn.o_proj", (hidden, queries), has_bias


def _feed_forward(config: Mapping[str, Any]) -> Iterator[tuple[str, str, _Shape, bool]]:
    kind, hidden = config["model_type"], config["hidden_size"]
    size = config.get("moe_intermediate_size", config["intermediate_size"])
    experts = config.get("num_experts") or config.get("num_local_experts")
    block = "block_sparse_moe" if kind == "mixtral" else "mlp"
    if experts:
        yield "ffn_gate_inp", f"{block}.gate", (experts, hidden), False
    for role, in_mixtral in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        shape = (hidden, size) if role == "down" else (size, hidden)
        name = in_mixtral if kind == "mixtral" else f"{role}_proj"
        if experts:
            yield f"ffn_{role}_exps", f"{block}.experts.{_EXPERT}.{name}", (experts, *shape), False
        else:
            yield f"ffn_{role}", f"{block}.{name}", shape, config["mlp_bias"] and kind == "llama"
