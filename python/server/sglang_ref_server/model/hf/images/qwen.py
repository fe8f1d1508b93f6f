"""Qwen's models: an image keeps its shape, and each token has a time, a row and a column."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ....backend import Ids, InputError
from ....config import StartupError
from ....engine.conditioning import Grid
from ....engine.runner import Span
from ...inserts import overlaps, rows_of
from ...transfer import send, upload
from .family import Family, Load, Tile

_GRIDS = "image_grid_thw"
_COUNTS = "patches_per_image"  # SGLang's gateway adds this.
# The processor's settings must equal these of the tower.
_SHARED_SETTINGS = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}


class Qwen2Vl(Family):
    """Qwen2-VL, Qwen2.5-VL and Qwen3.5. `pixel_values` has a row for each patch of each image."""

    tensor_names = frozenset({_GRIDS, _COUNTS})

    def load_processor(self, load: Load) -> Any:
        # AutoProcessor needs torchvision for video, and many checkpoints name a class that is gone.
        name = "Qwen2VLImageProcessor"
        processor = load(f"{name}Pil" if hasattr(transformers, f"{name}Pil") else name)
        for key, tower_key in _SHARED_SETTINGS.items():
            given, needed = getattr(processor, key), getattr(self.config.vision_config, tower_key)
            if given != needed:
                raise StartupError(
                    f"the image processor's {key} is {given!r:.40}, but the model takes {needed}"
                )
        return processor

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        tensors = self.processor(images=[image], return_tensors="pt")
        return (self.token_id,) * self._tokens(int(tensors[_GRIDS].prod())), tensors

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        if size is None:
            return 1
        if not self.processor.do_resize:
            return max(1, self._tokens(size[0] * size[1] // self.processor.patch_size**2))
        return self._tokens(self.processor.get_number_of_image_patches(size[1], size[0], {}))

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        width = 3 * self.processor.temporal_patch_size * self.processor.patch_size**2
        if pixels.dim() != 2 or pixels.shape[1] != width:
            raise InputError(f"the shape must be [patches, {width}], got {list(pixels.shape)}")
        if problem := self._problem_with_grids(len(pixels), tensors):
            raise InputError(problem, "tensors")

    def tiles(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> list[Tile]:
        tiles, merge, grids = [], self.processor.merge_size, tensors[_GRIDS].long()
        images = pixels.split_with_sizes(grids.prod(1).tolist())
        for patches, sides in zip(images, grids, strict=True):
            grid = Grid(int(sides[1]) // merge, int(sides[2]) // merge)
            tiles.append(Tile(patches, sides, grid.rows * grid.columns, grid))
        return tiles

    def run_tower(self, model: Any, tile: Tile) -> Tensor:
        assert tile.extra is not None
        output = model.model.visual(tile.pixels, grid_thw=tile.extra[None])
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        if not any(span.conditioning.inserts for span in spans):
            return inputs
        positions = upload([_positions(span) for span in spans], torch.int64, places.device)
        return inputs | {"position_ids": positions.permute(2, 0, 1)}

    def _tokens(self, patches: int) -> int:
        return int(patches // self.processor.merge_size**2)

    def _problem_with_grids(self, patches: int, tensors: Mapping[str, Tensor]) -> str | None:
        if (grids := tensors.get(_GRIDS)) is None:
            return f"this model needs {_GRIDS}"
        if grids.dim() != 2 or grids.shape[1] != 3 or grids.is_floating_point():
            found = f"{str(grids.dtype).removeprefix('torch.')} {list(grids.shape)}"
            return f"{_GRIDS} must be integers of the shape [images, 3], got {found}"
        if len(grids) > patches:
            return f"{_GRIDS} has {len(grids)} images, but pixel_values has {patches} patches"
        counts, merge = [], self.processor.merge_size
        for index, (frames, height, width) in enumerate(grids.tolist()):
            if frames != 1:
                return f"{_GRIDS}[{index}] must have 1 frame, got {frames}: video is not served"
            if min(height, width) < 1 or height % merge or width % merge:
                sides = f"positive multiples of {merge}, got {height} and {width}"
                return f"the height and the width in {_GRIDS}[{index}] must be {sides}"
            counts.append(height * width)
        if sum(counts) != patches:
            return f"{_GRIDS} calls for {sum(counts)} patches, but pixel_values has {patches}"
        stated = tensors.get(_COUNTS)
        if stated is not None and (stated.shape != (len(counts),) or stated.tolist() != counts):
            return f"{_COUNTS} disagrees with {_GRIDS}"
        return None


class Qwen3Vl(Qwen2Vl):
    """Qwen3-VL also adds features from inside the tower after its first layers ("deepstack")."""

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        inputs = Qwen2Vl.adapt_inputs(model, inputs, spans, places)
        if not (images := [found for found in overlaps(spans) if found[0].is_image]):
            return inputs
        *shape, width = inputs["inputs_embeds"].shape
        is_image = torch.zeros(shape, dtype=torch.bool)
        for _, _, target in images:
            is_image.view(-1)[target] = True
        rows = send(torch.cat([rows_of(insert)[part] for insert, part, _ in images]), places.device)
        return inputs | {
            "visual_pos_masks": send(is_image, places.device),
            "deepstack_visual_embeds": torch.split(rows, width, dim=1)[1:],
        }


def _positions(span: Span) -> list[tuple[int, int, int]]:
    """Return M-RoPE's time, row and column of each token. For text, the three are equal."""
    conditioning = span.conditioning
    positions: list[tuple[int, int, int]] = []

    def add_text(end: int) -> None:
        first = conditioning.position(start := span.start + len(positions))
        positions.extend((each, each, each) for each in range(first, first + end - start))

    for insert in conditioning.inserts_within(span.start, span.end):
        if insert.grid:
            add_text(insert.start)
            corner = conditioning.position(insert.start)
            for place in range(max(insert.start, span.start), min(insert.end, span.end)):
                row, column = divmod(place - insert.start, insert.grid.columns)
                positions.append((corner, corner + row, corner + column))
    add_text(span.end)
    return positions
