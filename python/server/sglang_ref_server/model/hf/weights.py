"""Hands a checkpoint's weights to transformers, dequantised if need be."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.quantisation import read_quantisation
from ...config import StartupError
from ..stored import Stored, index_tensors
from .folders import in_plain_utf8


def from_checkpoint(auto_class: Any, folder: Path, config: Any) -> Callable[..., Any]:
    """Return `from_pretrained`, with its weights and its config given.

    transformers never sees a quantised tensor. It would look for kernels to download, and what it
    can dequantise, and how exactly, differs between its releases.
    """
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    tensors = index_tensors(folder)  # This also names a damaged file clearly.
    if read_quantisation(folder) is None:
        if packed := [name for name, each in tensors.items() if each.dtype.startswith("F8")]:
            raise StartupError(f"{packed[0]} is FP8, but config.json has no quantization_config")
        path = in_plain_utf8(folder)
        return partial(auto_class.from_pretrained, path, config=config, use_safetensors=True)
    with torch.device("meta"):  # An auto class takes no tensors, so it only tells the real class.
        empty = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager")
    slices = {name: _Slice(each) for name, each in tensors.items()}
    return partial(type(empty).from_pretrained, None, config=empty.config, state_dict=slices)


@dataclass(frozen=True, slots=True)
class _Slice:
    """Stands for a slice of safetensors, so that a tensor is read only when it is needed."""

    stored: Stored

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.stored.read()[index]

    def get_shape(self) -> list[int]:
        return list(self.stored.shape)

    def get_dtype(self) -> str:
        return self.stored.dtype
