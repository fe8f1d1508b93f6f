"""Cuts an image as transformers' processor for Llama 4 does, which needs torchvision."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....config import StartupError
from ....image_tokens import llama4_grid

_MODES = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # The keys are Pillow's numbers.
_MOST_TILES = 1024
_DEFAULTS: dict[str, Any] = {
    "size": {"height": 336, "width": 336},
    "max_patches": 16,
    "resize_to_max_canvas": False,
    "resample": 2,
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tiling:
    side: int
    most_tiles: int
    fills_canvas: bool  # If set, a small image is enlarged as far as any grid allows.
    mode: str
    factor: float | None
    mean_and_std: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Tiling":
        """Read the settings of preprocessor_config.json."""
        given = _DEFAULTS | {key: value for key, value in stored.items() if value is not None}
        size, most = given["size"], given["max_patches"]
        size = {"height": size, "width": size} if isinstance(size, int) else size
        is_served = {
            "size": size.get("height") and size.get("height") == size.get("width"),
            "max_patches": isinstance(most, int) and 0 < most <= _MOST_TILES,
            "resample": given["resample"] in _MODES,
            "do_resize": given["do_resize"],
        }
        if key := next((key for key, served in is_served.items() if not served), None):
            raise StartupError(f"the processor's {key} of {given[key]!r:.80} is not supported")
        mean, std = (torch.tensor(given[key]).view(-1, 1, 1) for key in ("image_mean", "image_std"))
        return cls(
            side=size["height"],
            most_tiles=most,
            fills_canvas=given["resize_to_max_canvas"],
            mode=_MODES[given["resample"]],
            factor=given["rescale_factor"] if given["do_rescale"] else None,
            mean_and_std=(mean, std) if given["do_normalize"] else None,
        )

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return llama4_grid(width, height, self.side, self.most_tiles, self.fills_canvas)

    def cut(self, image: Any) -> Tensor:
        """Return an RGB image's tiles row by row, and its thumbnail if they are several."""
        (width, height), side = image.size, self.side
        rows, columns = self.grid(width, height)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        fitted = self._resize(pixels, *self._fit(height, width, rows * side, columns * side))
        canvas = fitted.new_zeros(3, rows * side, columns * side)
        canvas[:, : fitted.shape[1], : fitted.shape[2]] = fitted
        tiles = canvas.view(3, rows, side, columns, side).permute(1, 3, 0, 2, 4).flatten(0, 1)
        if len(tiles) > 1:
            tiles = torch.cat([tiles, self._resize(pixels, side, side)[None]])
        return self._normalise(tiles)

    def _fit(self, height: int, width: int, tallest: int, widest: int) -> tuple[int, int]:
        tallest, down = self._stretch(height, tallest)
        widest, across = self._stretch(width, widest)
        if across < down:
            return max(min(math.floor(height * across), tallest), 1), widest
        return tallest, max(min(math.floor(width * down), widest), 1)

    def _stretch(self, length: int, canvas: int) -> tuple[int, float | Tensor]:
        """Return the most that one side may become, and the scale that makes it so."""
        most = max(length, self.side)  # An image is enlarged only up to one tile.
        if most <= canvas and not self.fills_canvas:
            return most, most / length
        # transformers has the canvas as a tensor. Its float32 can round a side to another pixel.
        return canvas, torch.tensor(canvas) / length

    def _resize(self, pixels: Tensor, height: int, width: int) -> Tensor:
        smooths = self.mode != _MODES[0]
        resized: Tensor = torch.nn.functional.interpolate(
            pixels[None], (height, width), mode=self.mode, antialias=smooths
        )
        return resized[0]

    def _normalise(self, tiles: Tensor) -> Tensor:
        # The model was trained on pixels that were normalised in bfloat16.
        is_rounded = self.factor is not None and self.mean_and_std is not None
        tiles = tiles.bfloat16() if is_rounded else tiles.float()
        if self.factor is not None:
            tiles = tiles * self.factor
        if self.mean_and_std is not None:
            mean, std = (each.to(tiles.dtype) for each in self.mean_and_std)
            tiles = (tiles - mean) / std
        return tiles
