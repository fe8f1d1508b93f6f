"""What differs between families of vision models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ....backend import Ids, InputError
from ....config import StartupError
from ....engine.conditioning import Grid
from ....engine.runner import Span
from ....image_tokens import concatenate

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
        self.marker_id = self.token_id  # A chat template writes this token for an image.
        self.is_two_way = False  # If set, an image's tokens see each other both ways.

    def load_processor(self, load: Load) -> Any:
        return load("AutoProcessor")

    def process(self, image: Any) -> tuple[Ids, Mapping[str, Tensor]]:
        """Return the tokens that replace an image's one token, and the processor's tensors."""
        text = str(self.processor.image_token)
        inputs = self.processor(
            text=text, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        return tuple(inputs["input_ids"][0].tolist()), inputs

    def join(self, pieces: Sequence[Ids]) -> Ids:
        """Make one prompt of the tokens of texts and of the images between them."""
        return concatenate(pieces)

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
    def embedded_ids(config: Any, ids: Tensor) -> Tensor:
        """Return the ids whose embeddings stand for these tokens."""
        return ids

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


def check_sum(name: str, counts: Tensor, total: int, unit: str = "squares") -> None:
    """Refuse a tensor that only counts what pixel_values has, unless it counts rightly."""
    if (stated := counts.long().sum().item()) != total:
        raise InputError(f"{name} stands for {stated} {unit}, but {PIXELS} has {total}", "tensors")


def find_token(tokenizer: Any, token: str, stated: int | None = None) -> int:
    """Return a token's id, which must be the one that config.json states, if it states one."""
    ids: list[int] = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise StartupError(f"the tokenizer has no token {token}")
    if stated not in (None, ids[0]):
        raise StartupError(f"{token} is {ids[0]} in the tokenizer, but {stated} in config.json")
    return ids[0]
