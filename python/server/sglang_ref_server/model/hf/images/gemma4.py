"""Gemma 4: an image keeps its shape, and each square of its patches is pooled into one token."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....backend import Ids, InputError
from ....config import StartupError
from ....engine.runner import Span
from .family import Family, Load, Tile, check_sum
from .two_way import FULL, SLIDING, with_two_way_masks

_POSITIONS = ("image_position_ids", "pixel_position_ids")  # The second is vLLM's name.
_COUNTS = "num_soft_tokens_per_image"
# No setting of the processor gives an image more, and the tower's cost grows with their square.
MOST_TOKENS = 1120


class Gemma4(Family):
    tensor_names = frozenset({*_POSITIONS, _COUNTS})

    def __init__(self, config: Any, load: Load) -> None:
        if (tower := config.vision_config) is None:
            raise StartupError("config.json has no vision_config")
        super().__init__(config, load)
        for key in ("patch_size", "pooling_kernel_size"):
            if (found := getattr(self.processor, key, None)) != (wanted := getattr(tower, key)):
                raise StartupError(f"the processor's {key} is {found}, but the model's is {wanted}")
        self.is_two_way = config.text_config.use_bidirectional_attention == "vision"
        self._patch, self._kernel, self._longest = self.geometry(tower)

    def geometry(self, tower: Any) -> tuple[int, int, int]:
        """Return a patch's side in pixels, and a token's and the longest image's in patches."""
        return tower.patch_size, tower.pooling_kernel_size, tower.position_embedding_size

    def load_processor(self, load: Load) -> Any:
        return load("Gemma4ImageProcessorPil")  # The whole processor needs torchvision, for video.

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        sides = {"patch_size": self._patch, "pooling_kernel_size": self._kernel}
        tensors = self.processor([image], **sides, return_tensors="pt")
        tokens = (self.token_id,) * int(tensors[_COUNTS][0])
        return (self.config.boi_token_id, *tokens, self.config.eoi_token_id), tensors

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        return 1

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        width = 3 * self._patch**2
        if pixels.dim() < 2 or pixels.shape[-1] != width:
            shapes = f"[images, patches, {width}], got {list(pixels.shape)}"
            raise InputError(f"the shape must be {shapes}")
        if len(names := [name for name in _POSITIONS if name in tensors]) != 1:
            raise InputError(f"this model needs either {' or '.join(_POSITIONS)}", "tensors")
        name, shape = names[0], [*pixels.shape[:-1], 2]
        if list(tensors[name].shape) != shape or tensors[name].is_floating_point():
            raise InputError(f"{name} must hold integers in the shape {shape}", "tensors")
        tiles = self.tiles(pixels, tensors)
        for index, tile in enumerate(tiles):
            assert tile.extra is not None
            if len(tile.extra) > MOST_TOKENS * self._kernel**2:
                raise InputError(f"image {index} fills over {MOST_TOKENS} tokens")
            if not self._is_grid(tile.extra):
                problem = f"must list whole squares of {self._kernel} by {self._kernel} patches"
                raise InputError(f"{name} of image {index} {problem}, row by row", "tensors")
        if _COUNTS in tensors:
            check_sum(_COUNTS, tensors[_COUNTS], sum(tile.tokens or 0 for tile in tiles), "tokens")

    def tiles(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> list[Tile]:
        images = pixels.reshape(-1, *pixels.shape[-2:])
        given = next(tensors[name] for name in _POSITIONS if name in tensors)
        positions = given.long().reshape(len(images), -1, 2)
        is_real = (positions != -1).any(dim=-1)  # Padding has no say, so the tower is spared it.
        kept = is_real.any(dim=1).nonzero().flatten().tolist()
        parts = (
            (images[index][is_real[index]], positions[index][is_real[index]]) for index in kept
        )
        return [Tile(patches, xy, len(xy) // self._kernel**2) for patches, xy in parts]

    def run_tower(self, model: Any, tile: Tile) -> Tensor:
        assert tile.extra is not None
        output = model.model.get_image_features(tile.pixels[None], tile.extra[None]).pooler_output
        vectors: Tensor = output[0] if isinstance(output, tuple) else output
        return vectors

    @staticmethod
    def embedded_ids(config: Any, ids: Tensor) -> Tensor:
        marks = (config.image_token_id, config.video_token_id, config.audio_token_id)
        for mark in (each for each in marks if each is not None):
            ids = ids.masked_fill(ids == mark, config.text_config.pad_token_id)
        return ids

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        return with_two_way_masks(model, inputs, spans, places, (SLIDING,))

    def _is_grid(self, positions: Tensor) -> bool:
        columns, rows = (last + 1 for last in positions[-1].tolist())
        if any(side % self._kernel or not 0 < side <= self._longest for side in (columns, rows)):
            return False
        places = torch.arange(len(positions))
        return torch.equal(positions, torch.stack([places % columns, places // columns], dim=1))


class Gemma4Unified(Gemma4):
    """It has no tower. Each token is made from one large patch, which is Gemma 4's square."""

    def geometry(self, tower: Any) -> tuple[int, int, int]:
        return tower.patch_size * tower.pooling_kernel_size, 1, tower.mm_posemb_size

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        return with_two_way_masks(model, inputs, spans, places, (FULL, SLIDING), past_window=True)
