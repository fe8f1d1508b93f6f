"""Finding a Hugging Face folder and reading its JSON files."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config import StartupError

_log = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "*.model",
    "*.tiktoken",
    "*.jinja",
)
_OLDER_TOKENIZERS = ("vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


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


def weight_files(folder: Path) -> list[Path]:
    """List the checkpoint's safetensors files, whether or not they exist."""
    if (folder / _WEIGHTS).exists() or not (folder / _WEIGHT_INDEX).exists():
        return [folder / _WEIGHTS]
    shards = read_json(folder / _WEIGHT_INDEX).get("weight_map")
    problem = f"{folder / _WEIGHT_INDEX}: weight_map must map tensors to files in its folder"
    if not isinstance(shards, dict) or not shards:
        raise StartupError(problem)
    for name in shards.values():
        if not (isinstance(name, str) and name.isprintable() and Path(name).parts[-1:] == (name,)):
            raise StartupError(f"{problem}, got {name!r:.80}")
    return [folder / name for name in sorted(set(shards.values()))]


def find_config(name: str) -> Path:
    """Find the model's config.json alone, so that a model can be refused before it is fetched."""
    return _find("--model-path", name, ("config.json",), lambda folder: [folder / "config.json"])


def find_model(name: str) -> Path:
    patterns = (*TOKENIZER_FILES, _WEIGHT_INDEX, "model*.safetensors")
    return _find("--model-path", name, patterns, weight_files)


def find_tokenizer(flag: str, name: str) -> Path:
    """Find a folder with a tokenizer.json, or with an older kind of tokenizer to convert."""
    path = Path(os.path.expanduser(name))
    if path.name == "tokenizer.json" and os.path.isfile(path):
        return path.parent.resolve()

    def needed(folder: Path) -> list[Path]:
        found = (folder / each for each in _OLDER_TOKENIZERS if os.path.exists(folder / each))
        return [next(found, folder / "tokenizer.json")]

    folder = _find(flag, name, (*TOKENIZER_FILES, "vocab.txt"), needed)
    fetch_member(name, folder, "tokenizer.json")
    return folder


def fetch_member(name: str, folder: Path, member: str) -> Path | None:
    """Find or download a file that a model may lack. `name` has already resolved to `folder`."""
    if os.path.exists(folder / member) or os.path.isdir(os.path.expanduser(name)):
        return folder / member if os.path.exists(folder / member) else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(name, member, revision=folder.name) is not None:
        return None  # The hub's cache remembers that the file is absent.
    try:
        return Path(hf_hub_download(name, member, revision=folder.name))
    except Exception as error:
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if is_offline or not isinstance(error, errors.EntryNotFoundError):
            _log.warning("cannot ask the hub whether %r has %s; going on without", name, member)
        return None


def _find(
    flag: str, name: str, patterns: tuple[str, ...], needed: Callable[[Path], list[Path]]
) -> Path:
    # This uses os.path, since pathlib raises on an unknown ~user, an overlong name or an unreadable
    # folder.
    folder = Path(os.path.expanduser(name))
    if not (name and os.path.isdir(folder)):
        if os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"{flag} {name!r} is not a folder")
        cached = _cached_snapshot(name)
        complete = cached is not None and all(map(os.path.exists, needed(cached)))
        folder = cached if cached and complete else _download(flag, name, patterns)
    for path in needed(folder):
        if not os.path.exists(path):
            advice = "; only safetensors weights are read, never pickles or GGUF"
            raise StartupError(
                f"{flag} {name!r} has no {path.name}{advice if path.name == _WEIGHTS else ''}"
            )
    return folder.resolve()


def _cached_snapshot(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for member in ("config.json", "tokenizer.json"):
        try:
            path = try_to_load_from_cache(name, member)
        except ValueError:
            return None  # The name is not valid, and the download will say why.
        if isinstance(path, str):
            return Path(path).parent
    return None


def _download(flag: str, name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    _log.debug("fetching %s of %r", ", ".join(patterns), name)
    try:
        folder = snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])
    except Exception as error:  # The hub client's errors share no base class across its versions.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise StartupError(
            f"{flag} {name!r} is not a folder, and fetching it from the Hugging Face Hub "
            f"failed: {reason}"
        ) from None
    return Path(folder)
