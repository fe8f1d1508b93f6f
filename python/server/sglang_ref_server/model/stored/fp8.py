"""FP8 weights: each is multiplied by the scale of its block, its channel or its whole tensor."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from ...config import StartupError
from .mxfp4 import powers_of_two
from .plain import FLOAT_TYPES, Stored

_log = logging.getLogger(__name__)

_WEIGHT_TYPES = ("F8_E4M3", "F8_E5M2")
_EXPONENT_TYPES = ("U8", "F8_E8M0")
# Whatever its name says, a scale is a multiplier.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_weight_scale")
_RUN_TIME_SCALE = re.compile(r"([._](input|output|activation)|\.(q|k|v|kv|prob))_scale(_ub)?$")


def dequantised(
    tensors: Mapping[str, Stored], blocks: Sequence[tuple[int, int]]
) -> dict[str, Stored]:
    result = {name: each for name, each in tensors.items() if not _RUN_TIME_SCALE.search(name)}
    if unused := tensors.keys() - result.keys():
        message = "activations and KV are not quantised here, so scales such as %s are not used"
        _log.warning(message, min(unused))
    for name, weight in tensors.items():
        scales = [name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors]
        if weight.dtype not in _WEIGHT_TYPES:
            if scales and name.endswith((".weight", "_proj")):
                raise StartupError(f"{name} has a scale, but is {weight.dtype} and not FP8")
            continue
        if len(scales) != 1:
            raise StartupError(f"{name} is FP8, so it needs one scale, such as {name}_scale_inv")
        scale = result.pop(scales[0])
        extents = _extents(weight.shape, scale.shape, blocks)
        if extents is None or scale.dtype not in (*FLOAT_TYPES, *_EXPONENT_TYPES):
            raise StartupError(
                f"{scales[0]} is {scale.dtype} of shape {scale.shape}, which fits neither the "
                f"blocks nor the channels of a weight of shape {weight.shape}"
            )
        result[name] = Stored(weight.shape, "F32", partial(_read, weight, scale, extents))
    return result


def _extents(
    weight: tuple[int, ...], scale: tuple[int, ...], blocks: Sequence[tuple[int, int]]
) -> tuple[int, ...] | None:
    """Return how many weights one scale covers along each axis. Fused experts add a first axis."""
    if 0 in weight:
        return None
    if math.prod(scale) == 1:
        return weight
    scale += (1,) * (len(weight) - len(scale))
    if len(scale) != len(weight):
        return None
    channels = tuple(size if count == 1 else 1 for size, count in zip(weight, scale, strict=True))
    candidates = [(1,) * (len(weight) - 2) + block for block in blocks if len(weight) > 1]
    return next((each for each in (*candidates, channels) if _grid(weight, each) == scale), None)


def _grid(shape: tuple[int, ...], extents: tuple[int, ...]) -> tuple[int, ...]:
    """The last block along an axis may be a partial one."""
    return tuple(-(-size // extent) for size, extent in zip(shape, extents, strict=True))


def _read(weight: Stored, scale: Stored, extents: tuple[int, ...]) -> torch.Tensor:
    stored = scale.read().reshape(_grid(weight.shape, extents))
    factors = powers_of_two(stored) if scale.dtype in _EXPONENT_TYPES else stored.float()
    for axis, (size, extent) in enumerate(zip(weight.shape, extents, strict=True)):
        if 1 < extent < size:
            factors = factors.index_select(axis, torch.arange(size) // extent)
    return weight.read().float().mul_(factors)
