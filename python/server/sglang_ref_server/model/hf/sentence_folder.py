"""The settings of a sentence-transformers folder, apart from those of its pooling modules."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._sentence_settings import (
    MODEL_CONFIG,
    read_sentence_settings,
    section,
    transformer_config,
)

from ...checkpoint.files import read_json
from ...config import StartupError

_log = logging.getLogger(__name__)

Fetch = Callable[[str], Path | None]

_NO_LIMIT = 2**31
_TRANSFORMER_KEYS = (
    *("transformer_task", "modality_config", "module_output_name", "max_seq_length"),
    *("do_lower_case", "processing_kwargs", "tokenizer_name_or_path", "unpad_inputs", "backend"),
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args"),
    *("processor_kwargs", "query_length", "document_length", "query_expansion"),
)
_MODEL_KEYS = (
    *("__version__", "requirements", "model_type", "prompts", "default_prompt_name"),
    *("similarity_fn_name", "truncate_dim", "activation_fn"),
)
# These options of loading choose how to compute, which is for the server's flags to say.
_HOW_TO_COMPUTE = (
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "device_map"),
    *("add_pooling_layer", "use_cache"),
)


@dataclass(frozen=True, slots=True)
class Cut:
    """Shortens an input to `length` tokens, but keeps the special tokens around its text."""

    length: int
    from_left: bool
    frame: tuple[int, ...]  # The tokenizer puts these at the end that is cut.

    def __call__(self, ids: Sequence[int]) -> Sequence[int]:
        """Return the positions to keep."""
        if (excess := len(ids) - self.length) <= 0:
            return range(len(ids))
        count = len(self.frame)
        end = ids[:count] if self.from_left else ids[len(ids) - count :]
        kept = count if tuple(end) == self.frame else 0
        start = kept if self.from_left else self.length - kept
        return [*range(start), *range(start + excess, len(ids))]


class SentenceFolder:
    """The two files that describe the model and its Transformer module. It never changes."""

    def __init__(self, fetch: Fetch) -> None:
        def read(name: str) -> dict[str, Any]:
            return read_json(path) if (path := fetch(name)) else {}

        self.model = read(MODEL_CONFIG)
        self._name, self._transformer = transformer_config(read)
        self._tokenizer = read("tokenizer_config.json")
        try:
            self.text = read_sentence_settings(read)
        except ValueError as error:
            raise StartupError(str(error)) from None

    def check_transformer(self) -> None:
        """Refuse a Transformer module that gives anything but the last hidden states."""
        config = self._transformer
        modalities = section(config, "modality_config")
        call = section(modalities, "message", "text")
        for where, key, expected in (
            (config, "transformer_task", "feature-extraction"),
            (config, "module_output_name", "token_embeddings"),
            (call, "method", "forward"),
            (call, "method_output_name", "last_hidden_state"),
        ):
            if (found := where.get(key, expected)) != expected:
                raise StartupError(f"{self._name}: {key} must be {expected}, got {found!r:.80}")
        for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
            if others := sorted(section(config, key).keys() - _HOW_TO_COMPUTE):
                raise StartupError(
                    f"{self._name}: {key} sets {others[0]!r:.80}; put it in config.json instead"
                )
        warn_of_unknown(self._name, config, _TRANSFORMER_KEYS)
        warn_of_unknown(MODEL_CONFIG, self.model, _MODEL_KEYS)

    def warn_of_text_settings(self) -> None:
        """Embed takes ids, so only whoever tokenizes can apply these, and gateways do not."""
        text = self.text
        stated = {
            "default_prompt_name": text.prompt,
            "do_lower_case": text.lower_case,
            "a chat template in modality_config": text.message_format,
        }
        if names := [*(name for name, value in stated.items() if value), *text.unsupported]:
            _log.warning("callers who tokenize must apply the model's %s", ", ".join(names))

    def max_length(self) -> int:
        """Return the length past which sentence-transformers cuts an input."""
        length: Any = self.text.max_length
        length = self._tokenizer.get("model_max_length") if length is None else length
        if length is not None and (type(length) not in (int, float) or not length >= 1):
            raise StartupError(f"max_seq_length must be a positive number, got {length!r:.80}")
        return int(min(length or _NO_LIMIT, _NO_LIMIT))

    def cut(self, length: int, tokenizer_folder: Path) -> Cut:
        try:
            tokenizer = Tokenizer.load(tokenizer_folder)
            frame, framed = tokenizer.encode(""), tokenizer.encode("a")
        except TokenizerError:  # Under --skip-tokenizer-init there may be none.
            frame = framed = []
        differing = (i for i, token in enumerate(frame) if token != framed[i])
        seam = next(differing, len(frame))
        from_left = self._tokenizer.get("truncation_side") == "left"
        return Cut(length, from_left, tuple(frame[:seam] if from_left else frame[seam:])[:length])


def warn_of_unknown(file: object, config: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [key for key, value in config.items() if value and key not in known]:
        _log.warning("%s has keys that are unknown, and not applied: %.300r", file, unknown)
