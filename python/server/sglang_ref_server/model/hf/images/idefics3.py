"""Idefics3 and SmolVLM: each image is cut into squares, and each square has a mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ....backend import InputError
from .family import SquareTiles, Tile

_MASK = "pixel_attention_mask"


class Idefics3(SquareTiles):
    tensor_names = frozenset({_MASK})

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        tiles, pictures = 1, self.processor.image_processor
        if size and pictures.do_resize and pictures.size.get("longest_edge"):
            tiles = max(1, pictures.get_number_of_image_patches(size[1], size[0], {})[0])
        return tiles * int(getattr(self.processor, "image_seq_len", 1))

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        super().check(pixels, tensors)
        if _MASK in tensors and tensors[_MASK].numel() * 3 != pixels.numel():
            raise InputError(f"{_MASK} must have a value for each pixel", "tensors")

    def tiles(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> list[Tile]:
        squares = pixels.reshape(-1, *pixels.shape[-3:])
        shape = (len(squares), *squares.shape[2:])
        masks = tensors[_MASK].bool() if _MASK in tensors else torch.ones(shape, dtype=torch.bool)
        pairs = zip(squares, masks.reshape(shape), strict=True)
        # A square of zeros is padding.
        return [Tile(square, mask) for square, mask in pairs if square.any()]

    def features(self, model: Any, tile: Tile) -> Tensor:
        assert tile.extra is not None
        output = model.get_image_features(tile.pixels[None, None], tile.extra[None, None])
        vectors: Tensor = output.pooler_output[0]
        return vectors
