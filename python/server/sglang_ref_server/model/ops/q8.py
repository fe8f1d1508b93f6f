"""Matrices that are still packed as GGUF's Q8_0: bytes in the shape [outputs, blocks, 34].

A block is a float16 scale, and then a signed byte for each of 32 inputs. Their products are exact
in float32, so a packed matrix and its float32 copy are the same matrix.
"""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

BLOCK_INPUTS, SCALE_BYTES = 32, 2
BLOCK_BYTES = SCALE_BYTES + BLOCK_INPUTS


@runtime_checkable
class Packer(Protocol):
    """A layer that may keep its weights packed."""

    def blocks(self) -> Tensor | None:
        """Return a copy of the packed weights, or None if the layer has floats."""


def is_packed(weight: Tensor) -> bool:
    return weight.dtype is torch.uint8


def matrix_shape(weight: Tensor) -> tuple[int, int]:
    """Return the outputs and inputs of a matrix, packed or not."""
    if not is_packed(weight):
        outputs, inputs = weight.shape
        return outputs, inputs
    outputs, blocks, size = weight.shape
    assert size == BLOCK_BYTES
    return outputs, blocks * BLOCK_INPUTS


def as_floats(weight: Tensor) -> Tensor:
    """Dequantise a packed matrix. Any other tensor is returned as it is."""
    if not is_packed(weight):
        return weight
    scales = weight[..., :SCALE_BYTES].view(torch.float16)
    return weight[..., SCALE_BYTES:].view(torch.int8).float().mul_(scales).flatten(1)
