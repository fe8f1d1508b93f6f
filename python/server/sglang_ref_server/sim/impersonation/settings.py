"""Reads a real model's config.json without transformers, under any family's names for the keys."""

from collections.abc import Mapping
from typing import Any

from ...checkpoint.files import CONFIG
from ...config import StartupError

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_ALIASES = {
    "hidden_size": ("n_embd", "d_model", "dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("n_head_kv", "kv_n_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions",),
    "image_token_id": ("image_token_index",),
    "boi_token_id": ("boi_token_index",),
    "eoi_token_id": ("eoi_token_index",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "top_k_experts", "moe_k"),
}
_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_GEMMA3 = {"hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8}
_GEMMA3 |= {"num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208}
# Vision models' files leave out what their language model has in common with its family's defaults.
_DEFAULTS: Mapping[str, Mapping[str, int]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8},
    "gemma3_text": _GEMMA3 | {"max_position_embeddings": 131_072},
}
_MOST = 2**31 - 1


class Settings:
    """One object of a model's JSON files. A value of the wrong kind is a StartupError."""

    def __init__(self, values: Mapping[str, Any], file: str = CONFIG) -> None:
        self.model_type, self._file = str(values.get("model_type", "")), file
        stated = {key: value for key, value in values.items() if value is not None}
        self.values = {**_DEFAULTS.get(self.model_type, {}), **stated}

    @property
    def text(self) -> "Settings":
        """The language model's section, which is the whole file for a model of text alone."""
        for key in _TEXT_SECTIONS:
            if self.values.get(key):
                return self.section(key).text
        return self

    def section(self, key: str) -> "Settings":
        return Settings(self._of_kind(key, dict, "an object"), self._file)

    def entries(self, key: str) -> list[Any]:
        return list(self._of_kind(key, list, "a list"))

    def updated(self, other: "Settings") -> "Settings":
        return Settings(self.values | other.values, self._file)

    def get(self, *keys: str, most: int = _MOST) -> int | None:
        """Return the whole number under the first of these keys, or their aliases, that is set."""
        for key in (alias for each in keys for alias in (each, *_ALIASES.get(each, ()))):
            if (value := self.values.get(key)) is not None:
                if type(value) not in (int, float) or not 0 <= value <= most or value % 1:
                    raise self.refusal(key, f"a whole number from 0 to {most}")
                return int(value)
        return None

    def need(self, *keys: str, most: int = _MOST) -> int:
        if not (value := self.get(*keys, most=most)):
            raise StartupError(f"{self._file} must state a positive {' or '.join(keys)}")
        return value

    def factor(self, key: str, default: float) -> float:
        if (
            type(value := self.values.get(key, default)) not in (int, float)
            or not 0 < value < _MOST
        ):
            raise self.refusal(key, "a positive number")
        return float(value)

    def refusal(self, key: str, wanted: str) -> StartupError:
        return StartupError(f"{self._file}: {key} must be {wanted}, got {self.values[key]!r:.80}")

    def _of_kind(self, key: str, kind: type, wanted: str) -> Any:
        if not isinstance(value := self.values.get(key, kind()), kind):
            raise self.refusal(key, wanted)
        return value
