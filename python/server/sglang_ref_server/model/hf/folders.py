"""Temporary folders for transformers. They last until the server exits."""

import json
from pathlib import Path

from ...checkpoint.files import scratch_folder

_ADAPTER = "adapter_config.json"


def in_plain_utf8(folder: Path) -> Path:
    """Return the folder, or a stand-in if its JSON has a BOM, which transformers cannot read.

    The stand-in also hides an adapter, which transformers would apply to every request.
    """
    encodings = {path: _encoding(path) for path in folder.glob("*.json") if path.is_file()}
    if set(encodings.values()) <= {"utf-8"} and not (folder / _ADAPTER).exists():
        return folder
    stand_in = scratch_folder()
    for path in folder.iterdir():
        if path.name == _ADAPTER:
            continue
        if encoding := encodings.get(path):
            (stand_in / path.name).write_bytes(path.read_bytes().decode(encoding).encode())
        else:
            (stand_in / path.name).symlink_to(path.absolute())
    return stand_in


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
