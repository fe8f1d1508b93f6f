"""Opens a checkpoint's safetensors files, and tells the operator why one cannot be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..config import StartupError

_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {_reason(path, error)}") from None


def _reason(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError as failure:  # safetensors reports every failure to open as "no such file".
        return str(failure.strerror)
    if is_pointer:
        return "it is a Git LFS pointer; run `git lfs pull`"
    return f"it is damaged or cut short ({error})"
