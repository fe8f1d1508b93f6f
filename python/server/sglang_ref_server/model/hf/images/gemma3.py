"""Gemma 3: each image is squeezed into one square, whose tokens see each other both ways."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ....backend import Ids
from ....engine.runner import Span
from ....image_tokens import GemmaNewlines
from .family import Load, SquareTiles, check_sum, find_token
from .two_way import FULL, SLIDING, with_two_way_masks


class Gemma3(SquareTiles):
    tensor_names = frozenset({"num_crops", "num_patches"})  # The second is vLLM's.
    count_keys = "image_seq_length"

    def __init__(self, config: Any, load: Load) -> None:
        super().__init__(config, load)
        self.marker_id, self.is_two_way = config.boi_token_id, True
        find_token(self.processor.tokenizer, self.processor.boi_token, self.marker_id)
        encode = partial(self.processor.tokenizer.encode, add_special_tokens=False)
        self._newlines = GemmaNewlines(encode)

    def join(self, pieces: Sequence[Ids]) -> Ids:
        return self._newlines.join(pieces)

    def least_tokens(self, size: tuple[int, int] | None) -> int:
        return int(self.config.mm_tokens_per_image)

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        super().check(pixels, tensors)
        squares = pixels.shape[:-3].numel()
        if (crops := tensors.get("num_crops")) is not None:
            check_sum("num_crops", crops.long() + 1, squares)  # Each image is there uncropped too.
        if (patches := tensors.get("num_patches")) is not None:
            check_sum("num_patches", patches, squares)

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        return with_two_way_masks(model, inputs, spans, places, (FULL, SLIDING))
