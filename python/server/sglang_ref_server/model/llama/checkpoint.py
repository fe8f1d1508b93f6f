"""Reads a checkpoint's tensors one at a time, after checking all their names and shapes."""

import logging
import math
from collections import Counter
from pathlib import Path

import torch

from ...config import StartupError
from ..ops import q8
from ..stored import FLOAT_TYPES, Stored, index_tensors
from .architecture import EMBEDDING, HEAD, Architecture
from .names import under_our_names

_log = logging.getLogger(__name__)


class CheckpointReader:
    """A `WeightSource` for a checkpoint folder. The constructor checks every name and shape.

    It contains `HEAD` only if the model has an output head apart from its embedding.
    """

    def __init__(
        self, folder: Path, architecture: Architecture, cast_to: torch.dtype | None
    ) -> None:
        self._cast_to = cast_to
        self._types: Counter[torch.dtype] = Counter()
        shapes = architecture.tensor_shapes()
        allowed = {HEAD: shapes[EMBEDDING], **shapes}
        found = under_our_names(index_tensors(folder), architecture)
        self._tensors = {name: found[name] for name in sorted(found.keys() & allowed.keys())}
        for name, tensor in self._tensors.items():
            _check(name, tensor, allowed[name])
            self._types[FLOAT_TYPES[tensor.dtype]] += math.prod(tensor.shape)
        if architecture.tied_embeddings:
            self._tie()
        if missing := [name for name in shapes if name not in self._tensors]:
            raise StartupError(f"the checkpoint lacks {_some(missing)}")
        # Old checkpoints store the rotary frequencies, which config.json implies.
        unused = sorted(name for name in found.keys() - allowed if not name.endswith(".inv_freq"))
        if unused:
            _log.warning("config.json describes a model that does not use %s", _some(unused))

    @property
    def stored_type(self) -> torch.dtype:
        """The type that most of the checkpoint's values have."""
        return self._types.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> torch.Tensor:
        """A Q8_0 matrix stays packed, as `ops.q8` describes, unless it is to be cast."""
        stored = self._tensors[name]
        if stored.read_q8 and not self._cast_to:
            return stored.read_q8()
        tensor = stored.read()
        return tensor.to(self._cast_to or tensor.dtype)

    def _tie(self) -> None:
        """Tie as transformers does: either name will do, and two different tensors both count."""
        if HEAD not in self._tensors:
            return
        if EMBEDDING not in self._tensors:
            self._tensors[EMBEDDING] = self._tensors.pop(HEAD)
        elif torch.equal(*(q8.as_floats(self.read(name)) for name in (EMBEDDING, HEAD))):
            del self._tensors[HEAD]


def _check(name: str, tensor: Stored, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in FLOAT_TYPES:
        raise StartupError(
            f"{name} is {tensor.dtype}, not one of {', '.join(FLOAT_TYPES)}; "
            "config.json does not say that it is quantised so"
        )
    if tensor.shape != shape:
        raise StartupError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if names[1:] else "")
