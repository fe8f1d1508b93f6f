"""The facts about a real model that its server would report."""

from dataclasses import dataclass
from pathlib import Path

from ...backend import Routing
from ...checkpoint.files import CONFIG, read_json
from ...checkpoint.half_type import stated_half_type
from ...config import ServerConfig, StartupError
from .cache_sizes import CacheSizes, cache_sizes, layer_kinds, named_layers
from .settings import Settings

_MOST_WIDTH = 1 << 20
_TYPE_NAMES = {"float": "float32", "half": "float16"}
_ENCODERS = ("bert", "roberta", "mpnet", "electra", "deberta", "deberta-v2")
_CLASSIFIERS = ("ForSequenceClassification", "ForRewardModel")
# SGLang takes the first of these that a model has.
_CONTEXT_KEYS = ("max_sequence_length", "seq_length", "max_seq_len", "model_max_length")
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    settings: Settings
    vocab_size: int | None  # If the file does not say, the tokenizer does.
    hidden_size: int
    positions: int
    dtype: str
    cache: CacheSizes  # An encoder keeps nothing.
    is_causal: bool
    labels: tuple[str, ...]
    routing: Routing | None


def describe(folder: Path, config: ServerConfig) -> Description:
    settings = Settings(values := read_json(folder / CONFIG))
    if values.get("is_encoder_decoder"):
        raise StartupError("--sim-model names an encoder-decoder model, and those are not served")
    text, labels = settings.text, _labels(settings)
    is_causal = not (labels or settings.model_type.endswith(_ENCODERS))
    dtype = _TYPE_NAMES.get(config.dtype, config.dtype)
    if dtype == "auto":
        is_mxfp4 = settings.section("quantization_config").values.get("quant_method") == "mxfp4"
        dtype = "bfloat16" if is_mxfp4 else stated_half_type(values)
    item_bytes = 4 if dtype == "float32" else 2
    return Description(
        settings=settings,
        vocab_size=text.get("vocab_size") or settings.get("vocab_size"),
        hidden_size=text.need("hidden_size", most=_MOST_WIDTH),
        positions=_positions(text),
        dtype=dtype,
        cache=cache_sizes(text, item_bytes) if is_causal else CacheSizes(0, 0),
        is_causal=is_causal,
        labels=labels,
        routing=_routing(text) if is_causal and config.experts_flag else None,
    )


def _labels(settings: Settings) -> tuple[str, ...]:
    if not any(str(name).endswith(_CLASSIFIERS) for name in settings.entries("architectures")):
        return ()
    named = settings.section("id2label").values
    count = len(named) or settings.get("num_labels", most=_MOST_WIDTH) or 2
    return tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))


def _positions(text: Settings) -> int:
    """Follow SGLang 1.0.1: a scaling of RoPE lengthens a context that was stated without it."""
    rope = text.section("rope_scaling" if "rope_scaling" in text.values else "rope_parameters")
    is_included = (
        "original_max_position_embeddings" in rope.values
        or rope.values.get("rope_type") == "llama3"
        or text.model_type.startswith("gemma3")  # Only some of its layers are scaled.
    )
    if not (stated := text.get(*_CONTEXT_KEYS, "max_position_embeddings")):
        return _UNSTATED_CONTEXT
    return max(min(int(stated * (1 if is_included else rope.factor("factor", 1))), 2**31 - 1), 2)


def _routing(text: Settings) -> Routing | None:
    experts, top_k = text.get("num_experts"), text.get("num_experts_per_tok", most=1 << 10)
    if not (experts and top_k):
        return None
    layers, names = range(len(layer_kinds(text))), named_layers(text)
    step = text.get("decoder_sparse_step", "interleave_moe_layer_step") or 1
    first = text.get("first_k_dense_replace", "num_dense_layers") or 0
    sparse = [layer for layer, name in enumerate(names) if name in ("moe", "E")] or [
        layer
        for layer in layers[step - 1 :: step]
        if layer >= first and layer not in text.entries("mlp_only_layers")
    ]
    return Routing(len(layers), top_k, experts, tuple(sparse)) if sparse else None
