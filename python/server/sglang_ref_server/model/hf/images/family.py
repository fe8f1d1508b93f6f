"""What differs between families of vision models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ....backend import Ids, InputError
from ....engine.conditioning import Grid
from ....engine.runner import Span

# This loads the checkpoint's processor with the named class of transformers, and any options.
Load = Callable[..., Any]
PIXELS = "pixel_values"


class Tile(NamedTuple):
    """An image, or a part of one, that the tower encodes without regard to any other."""

    pixels: Tensor
    extra: Tensor | None = None  # The tower needs this too, such as a mask or a grid.
    tokens: int | None = None  # The prompt has this many tokens for it, if that is known.
    grid: Grid | None = None  # This is set if the tokens' positions depend on it.


class Family(ABC):
    """How one family's images become vectors, and how its layers take them.

    An instance holds no weights, since it is pickled for the process that decodes large files. Any
    thread may call it. The text of an InputError continues a sentence that names the image.
    """

    # A caller's pixel_values may come with these tensors. They are taken from the processor too.
    tensor_names: ClassVar[frozenset[str]] = frozenset()
    # These settings of the processor decide how many tokens it leaves for a tile.
    count_keys: ClassVar[str] = "image_seq_len"

    def __init__(self, config: Any, load: Load) -> None:
        self.config = config
        self.processor = self.load_processor(load)
        self.token_id: int = config.image_token_id

    def load_processor(self, load: Load) -> Any:
        return load("AutoProcessor")

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        """Return the tokens that replace an image's one token, and the processor's tensors."""
        text = str(self.processor.image_token)
        inputs = self.processor(
            text=text, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        return tuple(inputs["input_ids"][0].tolist()), inputs

    @abstractmethod
    def least_tokens(self, size: tuple[int, int] | None) -> int:
        """Tell how many tokens an image of this width and height, or any image, takes at least."""

    @abstractmethod
    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Raise InputError unless `tiles` and the tower can take a caller's tensors."""

    @abstractmethod
    def tiles(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> list[Tile]:
        """Split the tensors of one image or of several, and leave out padding."""

    @abstractmethod
    def run_tower(self, model: Any, tile: Tile) -> Tensor:
        """Return a row for each of a tile's tokens. The tile is on the model's device.

        A row starts with the token's embedding. Any further columns are for `adapt_inputs`.
        """

    @staticmethod
    def adapt_inputs(
        model: Any, inputs: dict[str, Any], spans: Sequence[Span], places: Tensor
    ) -> dict[str, Any]:
        """Change the positions or the mask that `decoder_inputs` made, or add to them.

        It is called for every pass, with images or without, on the engine's thread.
        """
        return inputs


class SquareTiles(Family):
    """A family whose tower takes squares of one size, and needs nothing else."""

    @property
    def side(self) -> int:
        return int(self.config.vision_config.image_size)

    def check(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> None:
        if pixels.dim() < 3 or pixels.shape[-3:] != (3, self.side, self.side):
            shapes = f"[images, 3, {self.side}, {self.side}], got {list(pixels.shape)}"
            raise InputError(f"the shape must be {shapes}")

    def tiles(self, pixels: Tensor, tensors: Mapping[str, Tensor]) -> list[Tile]:
        return [Tile(tile) for tile in pixels.reshape(-1, *pixels.shape[-3:])]

    def run_tower(self, model: Any, tile: Tile) -> Tensor:
        height, width = tile.pixels.shape[1:]
        try:
            return self.features(model, tile).flatten(0, -2)
        except (ValueError, RuntimeError):
            if height == width == self.side:
                raise
            raise InputError(
                f"becomes {width} by {height} pixels, but the model takes {self.side} by "
                f"{self.side}: its processor's size, crop_size, do_center_crop or "
                "max_image_size is wrong"
            ) from None

    def features(self, model: Any, tile: Tile) -> Tensor:
        vectors: Tensor = model.get_image_features(pixel_values=tile.pixels[None]).pooler_output[0]
        return vectors
