"""The tensors of safetensors files, just as they are stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from ...checkpoint.files import weight_files
from ...config import StartupError
from ..safetensors_files import opened

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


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
            for name in sorted(file.keys()):
                if paths.setdefault(name, path) != path and not name.endswith(".inv_freq"):
                    raise StartupError(f"{name} is in both {paths[name]} and {path}")
                part = file.get_slice(name)
                read = partial(_read, path, name)
                tensors[name] = Stored(tuple(part.get_shape()), part.get_dtype(), read)
    return tensors


def _read(path: Path, name: str) -> torch.Tensor:
    # Each read opens the file anew, so its pages leave our memory when the tensor is dropped.
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor
