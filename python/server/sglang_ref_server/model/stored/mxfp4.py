"""MXFP4 experts as GPT-OSS stores them: 32 four-bit numbers share one power of two."""

from collections.abc import Mapping
from functools import partial

import torch

from ...config import StartupError
from .plain import Stored

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.
_BLOCK_BYTES = 16


def dequantised(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    result = dict(tensors)
    for name in [each.removesuffix("_blocks") for each in tensors if each.endswith("_blocks")]:
        blocks, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales", None)
        if not (
            scales
            and blocks.dtype == scales.dtype == "U8"
            and len(scales.shape) == 3
            and blocks.shape == (*scales.shape, _BLOCK_BYTES)
        ):
            raise StartupError(
                f"MXFP4 needs {name}_blocks as bytes of shape [experts, outputs, blocks, 16], "
                f"and a byte for each block in {name}_scales"
            )
        experts, outputs, count = scales.shape
        shape = (experts, count * 2 * _BLOCK_BYTES, outputs)
        result[name] = Stored(shape, "F32", partial(_read, blocks, scales, shape))
    return result


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Decode E8M0, in which a byte is a biased exponent and nothing else."""
    return exponents.view(torch.uint8).view(torch.float8_e8m0fnu).float()


def _read(blocks: Stored, scales: Stored, shape: tuple[int, ...]) -> torch.Tensor:
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)])
    # A byte holds two numbers, and its low half comes first.
    pairs = torch.cartesian_prod(values, values).flip(1)
    result = torch.empty(shape)
    for expert, packed, exponents in zip(result, blocks.read(), scales.read(), strict=True):
        numbers = pairs[packed.int()].flatten(-2).mul_(powers_of_two(exponents)[..., None])
        expert.copy_(numbers.flatten(-2).T)
    return result
