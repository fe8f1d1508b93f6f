"""What the server tells callers about the model it serves."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_scheduler.text import Tokenizer

from ..config import StartupError
from .files import CONFIG, GENERATION_CONFIG, read_json

_log = logging.getLogger(__name__)

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These keys change what transformers' `generate` gives, unless they are unset or have this value.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "top_h", "dola_layers")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "constraints")),
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "max_length": 20,
    "top_k": 50,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelMetadata:
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    bos_token_id: int | None
    pad_token_id: int | None
    default_sampling: dict[str, float]
    # A Matryoshka embedding may be cut short: to these sizes, or to any if there are none.
    matryoshka_sizes: tuple[int, ...] | None = None


def read_metadata(folder: Path, tokenizer: Tokenizer | None, vocab_size: int) -> ModelMetadata:
    config = read_json(folder / CONFIG, required=False)  # sim may have only a tokenizer.
    # A vision model describes its language model in a section of its own.
    text = config.get("text_config")
    text = text if isinstance(text, dict) else {}
    generation = read_json(folder / GENERATION_CONFIG, required=False)

    def token_ids(key: str) -> list[int]:
        found: list[int | None] = [*_ids(CONFIG, text if config.get(key) is None else config, key)]
        found += [*_ids(GENERATION_CONFIG, generation, key), getattr(tokenizer, key, None)]
        # Some checkpoints write -1 for "none".
        return [id_ for id_ in dict.fromkeys(found) if id_ is not None and 0 <= id_ < vocab_size]

    return ModelMetadata(
        model_type=str(config.get("model_type", "")),
        architectures=tuple(map(str, config.get("architectures") or ())),
        vocab_size=vocab_size,
        eos_token_ids=tuple(token_ids("eos_token_id")),
        bos_token_id=next(iter(token_ids("bos_token_id")), None),
        pad_token_id=next(iter(token_ids("pad_token_id")), None),
        default_sampling=_sampling_defaults(generation),
        matryoshka_sizes=_matryoshka_sizes(config),
    )


def _matryoshka_sizes(config: dict[str, Any]) -> tuple[int, ...] | None:
    sizes = config.get("matryoshka_dimensions")
    if isinstance(sizes, list) and sizes:
        return tuple(size for size in sizes if isinstance(size, int))
    return () if config.get("is_matryoshka") is True else None


def warn_of_generation_settings(folder: Path) -> None:
    """Name the defaults that no caller is told of. A request states all of its own sampling."""
    has_own_file = (folder / GENERATION_CONFIG).exists()
    name = GENERATION_CONFIG if has_own_file else CONFIG  # Older models keep them in config.json.
    values = read_json(folder / name)
    keys = [
        key
        for key, neutral in _NEUTRAL.items()
        if values.get(key) not in (None, [], neutral)
        and not (has_own_file and key in _SAMPLING_DEFAULTS)
    ]
    if has_own_file and values.get("do_sample") is False:
        keys.append("do_sample")
    if keys:
        _log.warning("requests do not inherit %s from %s", ", ".join(keys), name)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """Read and check the defaults. Gateways put them into requests, and NaN is not even JSON."""
    values = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    for key, value in values.items():
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise StartupError(
                f"{GENERATION_CONFIG}: {key} must be a finite number, got {value!r:.80}"
            )
    return values


def _ids(file_name: str, settings: dict[str, Any], key: str) -> list[int]:
    value = settings.get(key)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(id_) is int for id_ in values):
        raise StartupError(
            f"{file_name}: {key} must be an integer or a list of them, got {value!r:.80}"
        )
    return values
