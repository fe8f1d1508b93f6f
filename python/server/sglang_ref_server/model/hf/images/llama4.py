"""Llama 4: an image is cut into squares with separators between them, and a thumbnail follows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ....backend import Ids, InputError
from ....config import StartupError
from ....image_tokens import Llama4Marks
from .family import PIXELS, Load, SquareTiles, Tile, check_sum, find_token
from .llama4_tiling import Tiling


class Llama4(SquareTiles):
    tensor_names = frozenset({"aspect_ratios", "patches_per_image"})
    count_keys = "size"

    def __init__(self, config: Any, load: Load) -> None:
        super().__init__(config, load)
        if (side := self.processor.side) != self.side:
            raise StartupError(f"the processor's size is {side}, but the model's is {self.side}")
        tokenizer, tower = load("AutoTokenizer"), config.vision_config
        find_token(tokenizer, "<|patch|>", self.token_id)
        self._tile_tokens = round((self.side // tower.patch_size * tower.pixel_shuffle_ratio) ** 2)
        tile = (self.token_id,) * self._tile_tokens
        self._marks = Llama4Marks(partial(find_token, tokenizer), tile)
        self.marker_id = self._marks.marker_id

    def load_processor(self, load: Load) -> Tiling:
        # This class only reads the settings. Llama 4's own needs torchvision.
        return Tiling.of(vars(load("BaseImageProcessor")))

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        ids = self._marks.tokens(*self.processor.grid(*image.size))
        return ids, {PIXELS: self.processor.cut(image)}

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        # The file may yet be turned upright, which changes the grid but not its area.
        rows, columns = self.processor.grid(*size) if size and all(size) else (1, 1)
        return int(rows * columns * self._tile_tokens)

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        super().check(pixels, tensors)
        squares = pixels.shape[:-3].numel()
        if (grids := tensors.get("aspect_ratios")) is not None:
            if grids.shape[-1:] != (2,):
                raise InputError("aspect_ratios must have two values for each image", "tensors")
            areas = grids.long().prod(dim=-1)
            check_sum("aspect_ratios", areas + (areas > 1), squares)
        if (patches := tensors.get("patches_per_image")) is not None:
            check_sum("patches_per_image", patches, squares)

    def features(self, model: Any, tile: Tile) -> Tensor:
        # get_image_features includes the projector only in newer releases of transformers.
        hidden = model.vision_model(tile.pixels[None]).last_hidden_state
        vectors: Tensor = model.multi_modal_projector(hidden)
        return vectors
