"""Turns images into the vectors that stand at a prompt's image tokens."""

import hashlib
import io
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ...backend import Ids, Images, InputError
from ...engine.conditioning import Insert
from ..transfer import as_tensor, to_floats
from .loading import load_processor

MOST_PIXELS = 64_000_000
_MOST_ELONGATED = 200  # Processors scale the short side up before they crop.
# For some other formats Pillow starts a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_CACHED_BYTES = 64 << 20
_MASK = "pixel_attention_mask"


class ImageEncoder:
    """Runs the vision tower beside the engine's thread, for one request at a time.

    It encodes each tile alone, so a tile's vectors depend on no other and can be cached. The cache
    must be cleared when the weights change.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._processor = model, load_processor(folder)
        self._token_id = model.config.image_token_id
        self._side = model.config.vision_config.image_size
        self._has_tiles = model.config.model_type != "llava"
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def clear_cache(self) -> None:
        self._cache.clear()

    def __call__(
        self, prompt: Ids, images: Images, max_length: int
    ) -> tuple[Ids, tuple[Insert, ...]]:
        with self._lock, torch.inference_mode():
            if images.pixel_values is None:
                prompt, tiles = self._expand(prompt, images, max_length)
                places = [at for at, token in enumerate(prompt) if token == self._token_id]
            else:
                places, tiles = self._places(prompt, images), self._received(images)
            found: list[Tensor] = []
            for tile in tiles:
                found.append(self._encode(*tile))
                if len(found) > len(places) // len(found[0]):
                    break
            if (count := sum(map(len, found))) != len(places):
                problem = f"the prompt has {len(places)} image tokens, but the images fill"
                raise InputError(f"{problem} {count}{' or more' * (len(found) < len(tiles))}")
            vectors = torch.cat(found)
        if not vectors.isfinite().all():
            raise InputError("the images' values are too large, or not numbers")
        return prompt, tuple(_inserts(places, vectors))

    def _expand(
        self, prompt: Ids, images: Images, max_length: int
    ) -> tuple[Ids, list[tuple[Tensor, Tensor | None]]]:
        marker = self._token_id if images.token_id is None else images.token_id
        if (count := prompt.count(marker)) != len(images.files):
            raise InputError(
                f"there are {len(images.files)} images, "
                f"but the prompt has the image token {marker} {count} times"
            )
        expanded: list[int] = []
        tiles, files = [], enumerate(images.files)
        for token in prompt:
            if token != marker:
                expanded.append(token)
                continue
            text, image = str(self._processor.image_token), _open(*next(files))
            try:
                inputs = self._processor(
                    text=text, images=[image], add_special_tokens=False, return_tensors="pt"
                )
            except ValueError as error:
                raise InputError(f"the model's processor refuses an image: {error}") from None
            expanded += inputs["input_ids"][0].tolist()
            if len(expanded) > max_length:
                raise InputError(f"with its images the prompt has over {max_length} tokens")
            tiles += self._tiles(inputs["pixel_values"], inputs)
        return tuple(expanded), tiles

    def _places(self, prompt: Ids, images: Images) -> list[int]:
        token_id = self._token_id if images.token_id is None else images.token_id
        ranges = images.placeholders or [range(len(prompt))]
        return [at for each in ranges for at in each if prompt[at] == token_id]

    def _received(self, images: Images) -> list[tuple[Tensor, Tensor | None]]:
        assert images.pixel_values is not None
        if unknown := images.tensors.keys() - ({_MASK} if self._has_tiles else set()):
            raise InputError(f"this model takes no {min(unknown)[:80]!r}", "tensors")
        pixels, side = as_tensor(images.pixel_values), self._side
        if pixels.dim() < 3 or pixels.shape[-3:] != (3, side, side):
            shapes = f"[images, 3, {side}, {side}], got {list(pixels.shape)}"
            raise InputError(f"the shape must be {shapes}")
        if not pixels.is_floating_point():
            raise InputError(f"must hold normalised floats, got {images.pixel_values.dtype}")
        extras = {name: as_tensor(raw) for name, raw in images.tensors.items()}
        if _MASK in extras and extras[_MASK].numel() * 3 != pixels.numel():
            raise InputError(f"{_MASK} must have a value for each pixel", "tensors")
        if not (tiles := self._tiles(pixels, extras)):
            raise InputError("holds only padding")
        return tiles

    def _tiles(
        self, pixels: Tensor, extras: Mapping[str, Tensor]
    ) -> list[tuple[Tensor, Tensor | None]]:
        tiles = pixels.reshape(-1, *pixels.shape[-3:]).float()
        if not self._has_tiles:
            return [(tile, None) for tile in tiles]
        masks = extras.get(_MASK, torch.ones(len(tiles), *tiles.shape[2:])).bool()
        pairs = zip(tiles, masks.reshape(len(tiles), *tiles.shape[2:]), strict=True)
        return [(tile, mask) for tile, mask in pairs if tile.any()]  # All zeros is padding.

    def _encode(self, tile: Tensor, mask: Tensor | None) -> Tensor:
        parts = (part.numpy().tobytes() for part in (tile, mask) if part is not None)
        key = hashlib.sha256(b"".join(parts)).digest()
        if key not in self._cache:
            model = self._model
            pixels = tile.to(model.device, model.dtype)[None]
            if mask is None:
                output = model.get_image_features(pixel_values=pixels)
            else:
                output = model.get_image_features(pixels[None], mask.to(model.device)[None, None])
            vectors = output.pooler_output[0].flatten(0, -2).float().cpu()
            while self._cache and len(self._cache) * vectors.nbytes > _CACHED_BYTES:
                self._cache.popitem(last=False)
            self._cache[key] = vectors
        self._cache.move_to_end(key)
        return self._cache[key]


def _open(index: int, data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if (pixels := image.width * image.height) > MOST_PIXELS:
            raise ValueError(f"it has {pixels} pixels, but the limit is {MOST_PIXELS}")
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            raise ValueError(f"one side is over {_MOST_ELONGATED} times the other")
        return ImageOps.exif_transpose(image).convert("RGB")
    except UnidentifiedImageError:
        raise InputError(f"image {index} is not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders raises its own kinds.
        raise InputError(f"image {index} cannot be read: {error}") from None


def _inserts(places: list[int], vectors: Tensor) -> Iterator[Insert]:
    """Yield one insert for each run of neighbouring places."""
    for _, members in itertools.groupby(range(len(places)), lambda row: places[row] - row):
        rows = list(members)
        values = to_floats(vectors[rows[0] : rows[-1] + 1])
        yield Insert.of(places[rows[0]], places[rows[-1]] + 1, values)
