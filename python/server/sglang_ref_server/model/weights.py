"""Reads a checkpoint's tensors one at a time, after checking all their names and shapes."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ..checkpoint import weight_files
from ..config import StartupError

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Weights:
    def __init__(
        self, folder: Path, shapes: Mapping[str, tuple[int, ...]], cast_to: torch.dtype | None
    ) -> None:
        self._cast_to = cast_to
        self._types: Counter[torch.dtype] = Counter()
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                self._index(path, shapes)
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
        if missing := [name for name in shapes if name not in self._files]:
            raise StartupError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")

    @property
    def stored_type(self) -> torch.dtype:
        """The type that most of the checkpoint's values have."""
        return self._types.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> torch.Tensor:
        # Opened per tensor, so the file's pages leave our memory once the tensor is dropped.
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor.to(self._cast_to or tensor.dtype)

    def _index(self, path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        with safe_open(path, "pt") as file:
            for name in shapes.keys() & file.keys():
                tensor = file.get_slice(name)
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if shape != shapes[name]:
                    raise StartupError(
                        f"{name} has shape {shape}, but config.json implies {shapes[name]}"
                    )
                if dtype not in _FLOAT_TYPES:
                    raise StartupError(f"{name} is {dtype}, not one of {', '.join(_FLOAT_TYPES)}")
                self._files[name] = path
                self._types[_FLOAT_TYPES[dtype]] += math.prod(shape)
