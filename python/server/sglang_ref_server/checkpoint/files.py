"""The files of a Hugging Face folder, and reading those that hold JSON."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from sglang_scheduler.text._files import PATTERNS

from ..config import StartupError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
# These patterns cover what our clients read, and what other programs expect beside a tokenizer.
TOKENIZER_FILES = (
    *PATTERNS,
    CONFIG,
    GENERATION_CONFIG,
    "vocab.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "*.model",
    "*.tiktoken",
    "*.jinja",
)
WEIGHTS = "model.safetensors"
# In the folder that stands in for a GGUF model, this is a link to the model's first file.
GGUF_LINK = "gguf-weights"
_INDEX_SUFFIX = ".index.json"


def scratch_folder() -> Path:
    """Make a folder that lasts until the server exits."""
    folder = Path(tempfile.mkdtemp(prefix="sglang-ref-server-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if an optional file is absent."""
    if not required and not path.exists():
        return {}
    if not isinstance(content := read_json_value(path), dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # From bytes, json detects a BOM and UTF-16.
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None


def weight_entry_names(folder: Path) -> tuple[str, ...]:
    """Name the files that may hold the weights or their index. The first that exists counts."""
    chosen = read_json(folder / CONFIG, required=False).get("transformers_weights")
    if chosen is None:
        return WEIGHTS, WEIGHTS + _INDEX_SUFFIX
    if not (_is_file_name(chosen) and chosen.removesuffix(_INDEX_SUFFIX).endswith(".safetensors")):
        raise StartupError(
            f"{CONFIG}: transformers_weights must name a safetensors file or index in its folder, "
            f"got {chosen!r:.80}"
        )
    return (chosen,)


def weight_files(folder: Path) -> list[Path]:
    """List the checkpoint's safetensors files, whether or not they exist."""
    entries = [folder / name for name in weight_entry_names(folder)]
    entry = next(filter(os.path.exists, entries), entries[0])
    if not entry.name.endswith(_INDEX_SUFFIX):
        return [entry]
    shards = read_json(entry).get("weight_map")
    problem = f"{entry}: weight_map must map tensors to files in its folder"
    if not isinstance(shards, dict) or not shards:
        raise StartupError(problem)
    for name in shards.values():
        if not _is_file_name(name):
            raise StartupError(f"{problem}, got {name!r:.80}")
    return [folder / name for name in sorted(set(shards.values()))]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).parts[-1:] == (name,)
