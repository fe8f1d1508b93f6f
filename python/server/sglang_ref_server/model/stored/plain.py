"""The tensors of safetensors files, just as they are stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...checkpoint.files import weight_files
from ...config import StartupError
from ..safetensors_files import opened

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Reading so many bytes takes longer than parsing one entry of a header.
_BYTES_PER_ENTRY = 16 << 10


@dataclass(frozen=True)
class Stored:
    """A tensor that is still on disk. The shape and type are those of what `read` returns."""

    shape: tuple[int, ...]
    dtype: str  # This is safetensors' name for it.
    read: Callable[[], torch.Tensor]
    # A Q8_0 matrix can also be read packed, in the form that `ops.q8` describes.
    read_q8: Callable[[], torch.Tensor] | None = field(default=None, kw_only=True)


def index_safetensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    paths: dict[str, Path] = {}
    for path in weight_files(folder):
        with opened(path) as file:
            names = sorted(file.keys())
            reader = _Reader(path, len(names))
            for name in names:
                if paths.setdefault(name, path) != path and not name.endswith(".inv_freq"):
                    raise StartupError(f"{name} is in both {paths[name]} and {path}")
                part = file.get_slice(name)
                read = partial(reader.read, name)
                tensors[name] = Stored(tuple(part.get_shape()), part.get_dtype(), read)
    return tensors


class _Reader:
    """Reads one file's tensors, and opens the file anew after a few bytes.

    Pages leave our memory only once their opening and its tensors are dropped. But each opening
    parses the header, which lists thousands of tensors for a mixture of experts.
    """

    def __init__(self, path: Path, tensor_count: int) -> None:
        self._path, self._bytes_per_opening = path, tensor_count * _BYTES_PER_ENTRY
        self._opening: tuple[Any, int] | None = None  # It has the file, and the bytes left to read.

    def read(self, name: str) -> torch.Tensor:
        file, left = self._opening or (safe_open(self._path, "pt"), self._bytes_per_opening)
        tensor: torch.Tensor = file.get_tensor(name)
        self._opening = (file, left - tensor.nbytes) if tensor.nbytes < left else None
        return tensor
