"""Reads a checkpoint's tensors one at a time, after checking all their names and shapes."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open

from ...checkpoint.files import weight_files
from ...config import StartupError
from ..safetensors_files import opened
from .architecture import EMBEDDING, HEAD, Architecture

_log = logging.getLogger(__name__)

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class CheckpointReader:
    """A `WeightSource` for a checkpoint folder. The constructor checks every name and shape.

    It contains `HEAD` only if the model has an output head apart from its embedding.
    """

    def __init__(
        self, folder: Path, architecture: Architecture, cast_to: torch.dtype | None
    ) -> None:
        self._cast_to = cast_to
        self._types: Counter[torch.dtype] = Counter()
        # Each tensor has a file, and a name within that file.
        self._places: dict[str, tuple[Path, str]] = {}
        shapes = architecture.tensor_shapes()
        allowed = {HEAD: shapes[EMBEDDING], **shapes}
        unused: list[str] = []
        for path in weight_files(folder):
            unused += self._index(path, allowed)
        if architecture.tied_embeddings:
            self._tie()
        if missing := [name for name in shapes if name not in self._places]:
            raise StartupError(f"the checkpoint lacks {_some(missing)}")
        # Old checkpoints store the rotary frequencies, which config.json implies.
        if unused := sorted(name for name in unused if not name.endswith(".inv_freq")):
            _log.warning("config.json describes a model that does not use %s", _some(unused))

    @property
    def stored_type(self) -> torch.dtype:
        """The type that most of the checkpoint's values have."""
        return self._types.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> torch.Tensor:
        path, stored_name = self._places[name]
        # Each read opens the file anew, so its pages leave our memory when the tensor is dropped.
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor.to(self._cast_to or tensor.dtype)

    def _index(self, path: Path, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
        """Note the file's tensors that `shapes` names, and return the others' names."""
        with opened(path) as file:
            names = set(file.keys())
            for name in sorted(names & shapes.keys()):
                tensor = file.get_slice(name)
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if dtype not in _FLOAT_TYPES:
                    raise StartupError(
                        f"{name} is {dtype}, not one of {', '.join(_FLOAT_TYPES)}; "
                        "quantised models are refused"
                    )
                if shape != shapes[name]:
                    raise StartupError(
                        f"{name} has shape {shape}, but config.json implies {shapes[name]}"
                    )
                if name in self._places:
                    raise StartupError(f"{name} is in both {self._places[name][0]} and {path}")
                self._places[name] = (path, name)
                self._types[_FLOAT_TYPES[dtype]] += math.prod(shape)
        return names - shapes.keys()

    def _tie(self) -> None:
        """Tie as transformers does: either name will do, and two different tensors both count."""
        if HEAD not in self._places:
            return
        if EMBEDDING not in self._places:
            self._places[EMBEDDING] = self._places.pop(HEAD)
        elif torch.equal(self.read(EMBEDDING), self.read(HEAD)):
            del self._places[HEAD]


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if names[1:] else "")
