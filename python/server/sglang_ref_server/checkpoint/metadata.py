"""What the server tells callers about the model it serves."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_scheduler.text import Tokenizer

from ..config import StartupError
from .files import read_json

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelMetadata:
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    bos_token_id: int | None
    pad_token_id: int | None
    default_sampling: dict[str, float]


def read_metadata(folder: Path, tokenizer: Tokenizer | None, vocab_size: int) -> ModelMetadata:
    config = read_json(folder / _CONFIG, required=False)  # sim may have only a tokenizer.
    # A vision model describes its language model in a section of its own.
    text = config.get("text_config")
    text = text if isinstance(text, dict) else {}
    generation = read_json(folder / _GENERATION, required=False)

    def token_ids(key: str) -> list[int]:
        found: list[int | None] = [*_ids(_CONFIG, text if config.get(key) is None else config, key)]
        found += [*_ids(_GENERATION, generation, key), getattr(tokenizer, key, None)]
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
    )


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """Read and check the defaults. Gateways put them into requests, and NaN is not even JSON."""
    values = {key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None}
    for key, value in values.items():
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            raise StartupError(f"{_GENERATION}: {key} must be a finite number, got {value!r:.80}")
    return values


def _ids(file_name: str, settings: dict[str, Any], key: str) -> list[int]:
    value = settings.get(key)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(id_) is int for id_ in values):
        raise StartupError(
            f"{file_name}: {key} must be an integer or a list of them, got {value!r:.80}"
        )
    return values
