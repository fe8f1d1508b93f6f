"""LLaVA: each image is cropped to one square."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....backend import Ids, InputError
from .family import SquareTiles


class Llava(SquareTiles):
    count_keys = "patch_size, num_additional_image_tokens or vision_feature_select_strategy"

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        if getattr(self.processor, "patch_size", 1) is None:
            raise InputError("cannot be expanded: the model's processor states no patch_size")
        return super().process(image)

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        if type(self.processor).__name__ != "LlavaProcessor":  # Pixtral's keeps an image's shape.
            return 1
        patches: int = (self.side // self.config.vision_config.patch_size) ** 2
        return patches - 1  # The first of the tower's vectors may be dropped.
