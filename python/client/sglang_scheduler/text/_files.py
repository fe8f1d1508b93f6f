"""Getting a tokenizer's files from a folder, the Hugging Face hub or a ZIP archive.

Failures are OSError or ValueError with the cause alone; the caller names the source.
"""

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_scheduler.text import _hub
from sglang_scheduler.text._sentence_settings import MODEL_CONFIG, TRANSFORMER_CONFIGS

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE_FOLDER = "additional_chat_templates"
PATTERNS = (
    *(TOKENIZER, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, TEMPLATE_JSON),
    *(f"{TEMPLATE_FOLDER}/*.jinja", MODEL_CONFIG, *TRANSFORMER_CONFIGS),
)

# The smg gateway applies these limits to the same archive.
MAX_ARCHIVE_BYTES = 200 << 20
_MAX_UNPACKED_BYTES = 500 << 20
_MAX_ENTRIES = 50
_LEAVES_FOLDER = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.($|[/\\])")
_END_RECORD = b"PK\x05\x06"


def read_source(source: str | os.PathLike[str]) -> dict[str, bytes]:
    """Read the files of a folder, those beside a tokenizer.json, or those of a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        if not _could_be_hub_name(source):
            raise FileNotFoundError("no such file or folder")
        path = _hub_folder(os.fspath(source))
    folder = path if path.is_dir() else path.parent
    found = (file for pattern in PATTERNS for file in folder.glob(pattern))
    paths = {file.relative_to(folder).as_posix(): file for file in found}
    if path != folder:
        paths[TOKENIZER] = path
    return {name: file.read_bytes() for name, file in paths.items() if file.is_file()}


def parse_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """An absent file reads as empty. Given bytes, `json` copes with a BOM and with UTF-16."""
    try:
        value = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object, not {type(value).__name__}")
    return value


def _could_be_hub_name(source: str | os.PathLike[str]) -> bool:
    return (
        isinstance(source, str)
        and source[:1].isalnum()
        and source.count("/") <= 1
        and not source.endswith(".json")
    )


def _hub_folder(name: str) -> Path:
    try:
        snapshot = _hub.Snapshot(name, (TOKENIZER, CONFIG))
        snapshot.fetch(PATTERNS)
        if not (snapshot.folder / TOKENIZER).exists() and snapshot.move_on():
            snapshot.fetch(PATTERNS)
    except OSError as error:
        raise OSError(f"no such folder, and the hub did not provide it: {error}") from error
    return snapshot.folder


def _check_entries(count: int) -> None:
    if count > _MAX_ENTRIES:
        raise ValueError(f"it has {count} entries, but the limit is {_MAX_ENTRIES}")


def read_archive(archive: bytes, patterns: Sequence[str] = PATTERNS) -> dict[str, bytes]:
    """Read the files in memory: a member's name is never used as a path."""
    import zipfile
    import zlib

    if len(archive) > MAX_ARCHIVE_BYTES:
        raise ValueError(f"it is larger than {MAX_ARCHIVE_BYTES >> 20} MiB")
    # zipfile would first parse the whole directory, which can hold millions of entries.
    end = archive.rfind(_END_RECORD, -(1 << 16) - 22)
    if end >= 0:
        _check_entries(int.from_bytes(archive[end + 10 : end + 12], "little"))
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as bundle:
            members = bundle.infolist()
            _check_entries(len(members))
            if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MiB")
            for member in members:
                if _LEAVES_FOLDER.search(member.filename):
                    raise ValueError(f"the path {member.filename!r:.80} leaves the archive")
            files = {}
            for member in members:
                if not _hub.matches(member.filename, patterns):
                    continue
                # Only deflate, read with a size, stops inflating at the size that was declared.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"{member.filename} is neither stored nor deflated")
                with bundle.open(member) as file:
                    files[member.filename] = file.read(member.file_size)
            return files
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a readable ZIP file: {error}") from error
