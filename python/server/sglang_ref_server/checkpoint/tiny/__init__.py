"""`--model-path tiny`: a small Llama that is built in code and needs no download."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...config import SIM, StartupError
from . import tokenizer

NAME = "tiny"
# Raise the version when any file's content changes: each version has its own folder.
VERSION = 1
CACHE_VARIABLE = "SGLANG_REF_SERVER_CACHE"

CONFIG: Mapping[str, Any] = {
    "tiny_version": VERSION,
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": tokenizer.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": tokenizer.SPECIAL_IDS[tokenizer.BOS],
    "eos_token_id": tokenizer.SPECIAL_IDS[tokenizer.EOS],
    "pad_token_id": tokenizer.SPECIAL_IDS[tokenizer.PAD],
}
_WEIGHTS = "model.safetensors"
_WEIGHTS_SHA256 = "b64ac3089e7c7e3934cd48fc3505cc9c44ff9afb5b9591a6e1d4a6df2174cbde"
WeightWriter = Callable[[Mapping[str, Any], Path], None]


def ensure_folder(write_weights: WeightWriter | None) -> Path:
    """Return the model's folder in the user's cache. Write it if it is absent or damaged.

    Without `write_weights` the folder is sim's, which needs only the config and the tokenizer.
    """
    folder = _cache_folder() / f"{NAME if write_weights else SIM}-v{VERSION}"
    texts = {"config.json": json.dumps(CONFIG, indent=2), **tokenizer.files()}
    if _is_intact(folder, texts, has_weights=bool(write_weights)):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder.parent) as scratch:
            draft = Path(scratch, NAME)
            draft.mkdir()
            for name, text in texts.items():
                (draft / name).write_bytes(text.encode())
            if write_weights:
                write_weights(CONFIG, draft / _WEIGHTS)
            _move_into_place(draft, folder)
    except OSError as error:
        raise StartupError(
            f"cannot write the tiny model to {folder}: {error.strerror}; set {CACHE_VARIABLE}"
        ) from None
    return folder


def _is_intact(folder: Path, texts: Mapping[str, str], *, has_weights: bool) -> bool:
    try:
        if any((folder / name).read_bytes() != text.encode() for name, text in texts.items()):
            return False
        return not has_weights or (
            hashlib.sha256((folder / _WEIGHTS).read_bytes()).hexdigest() == _WEIGHTS_SHA256
        )
    except OSError:
        return False


def _cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sglang-ref-server"
    ).absolute()


def _move_into_place(draft: Path, folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        folder.unlink(missing_ok=True)
    try:
        draft.rename(folder)
    except OSError:
        # Another server won the race, or the folder is damaged. The content is the same.
        for path in draft.iterdir():
            if (folder / path.name).is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
