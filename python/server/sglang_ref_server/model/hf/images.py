"""Turns images into the vectors that stand at a prompt's image tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backend import Effort, HeavyImageError, Ids, InputError, RawTensor
from ...cancellation import stop_if_cancelled
from ...child import Child
from ..device import shortage_as_memory_error
from ..transfer import as_tensor, to_floats
from . import image_files
from .loading import load_processor

_CACHED_BYTES = 64 << 20
_CHILD_BYTES = 3 << 30  # The largest image takes about half of this.
_MASK = "pixel_attention_mask"
_COUNT_KEYS = (
    "patch_size, num_additional_image_tokens, vision_feature_select_strategy or image_seq_len"
)


class _Tile(NamedTuple):
    pixels: Tensor
    mask: Tensor | None
    tokens: int | None  # The processor left this many tokens for it, if it came from a file.


class ImageEncoder:
    """The `ImageEncoder` of a transformers model.

    It encodes each tile alone, so a tile's vectors depend on no other and can be cached. `guarded`
    keeps that apart from changes of the weights, which must clear the cache.
    """

    def __init__(self, model: Any, folder: Path, guarded: Callable[[Any], Any]) -> None:
        self._model, self._processor = model, load_processor(folder)
        self.token_id: int = model.config.image_token_id
        self._side = model.config.vision_config.image_size
        self._has_tiles = model.config.model_type != "llava"
        self._cache: OrderedDict[bytes, array[float]] = OrderedDict()
        self._vectors: Callable[[bytes, _Tile], array[float]] = guarded(self._cached)
        self._on_thread = partial(_preprocess, self._processor)
        self._in_child = Child(self._on_thread, _CHILD_BYTES)
        tower = model.model.vision_model if self._has_tiles else model.model.vision_tower
        for layers in tower.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: stop_if_cancelled())

    def clear_cache(self) -> None:
        self._cache.clear()

    def least_tokens(self, file: bytes | None) -> int:
        try:
            size = None if file is None else image_files.read_size(file)
        except HeavyImageError:
            size = None
        processor, pictures = self._processor, self._processor.image_processor
        if type(processor).__name__ == "LlavaProcessor":
            patches: int = (self._side // self._model.config.vision_config.patch_size) ** 2
            return patches - 1  # The first of the tower's vectors may be dropped.
        tiles = 1
        if size and self._has_tiles and pictures.do_resize and pictures.size.get("longest_edge"):
            tiles = max(1, pictures.get_number_of_image_patches(size[1], size[0], {})[0])
        return tiles * int(getattr(processor, "image_seq_len", 1))

    def preprocess(
        self, file: bytes, most_tokens: int, *, like_vllm: bool, effort: Effort
    ) -> tuple[Ids, list[_Tile]]:
        if getattr(self._processor, "patch_size", 1) is None:
            raise InputError("cannot be expanded: the model's processor states no patch_size")
        with shortage_as_memory_error():
            run = self._in_child if effort == "heavy" else self._on_thread
            ids, tensors = run(effort, file, most_tokens, like_vllm)
            if not tensors:
                return ids, []
            if not (tiles := self._tiles(tensors["pixel_values"], tensors)):
                raise InputError("is all zeros once normalised, which the model takes for padding")
        tokens = ids.count(self.token_id) // len(tiles)
        return ids, [tile._replace(tokens=tokens) for tile in tiles]

    def split(self, pixel_values: RawTensor, tensors: Mapping[str, RawTensor]) -> list[_Tile]:
        if unknown := tensors.keys() - ({_MASK} if self._has_tiles else set()):
            raise InputError(f"this model takes no {min(unknown)[:80]!r}", "tensors")
        pixels, side = as_tensor(pixel_values), self._side
        if pixels.dim() < 3 or pixels.shape[-3:] != (3, side, side):
            shapes = f"[images, 3, {side}, {side}], got {list(pixels.shape)}"
            raise InputError(f"the shape must be {shapes}")
        if not pixels.is_floating_point():
            raise InputError(f"must hold normalised floats, got {pixel_values.dtype}")
        extras = {name: as_tensor(raw) for name, raw in tensors.items()}
        if _MASK in extras and extras[_MASK].numel() * 3 != pixels.numel():
            raise InputError(f"{_MASK} must have a value for each pixel", "tensors")
        with shortage_as_memory_error():
            tiles = self._tiles(pixels, extras)
        if not tiles:
            raise InputError("holds only padding")
        return tiles

    def encode(self, tile: _Tile) -> "array[float]":
        key = hashlib.sha256(repr(tile.pixels.shape).encode())
        with shortage_as_memory_error():
            tile = tile._replace(pixels=tile.pixels.float())
            for part in (tile.pixels, tile.mask):
                key.update(b"" if part is None else part.numpy().tobytes())
            return self._vectors(key.digest(), tile)

    def _tiles(self, pixels: Tensor, extras: Mapping[str, Tensor]) -> list[_Tile]:
        tiles = pixels.reshape(-1, *pixels.shape[-3:])
        if not self._has_tiles:
            return [_Tile(tile, None, None) for tile in tiles]
        shape = (len(tiles), *tiles.shape[2:])
        masks = extras[_MASK].bool() if _MASK in extras else torch.ones(shape, dtype=torch.bool)
        pairs = zip(tiles, masks.reshape(shape), strict=True)
        # A tile of zeros is padding.
        return [_Tile(tile, mask, None) for tile, mask in pairs if tile.any()]

    def _cached(self, key: bytes, tile: _Tile) -> "array[float]":
        if key not in self._cache:
            vectors = self._run_tower(tile)
            if tile.tokens not in (None, len(vectors)):
                problem = f"fills {len(vectors)} tokens a tile, but the model's processor leaves"
                raise InputError(f"{problem} {tile.tokens}: its {_COUNT_KEYS} is wrong")
            if not vectors.isfinite().all():
                raise InputError("has values that are too large, or not numbers")
            while self._cache and len(self._cache) * vectors.nbytes > _CACHED_BYTES:
                self._cache.popitem(last=False)
            self._cache[key] = to_floats(vectors)
        self._cache.move_to_end(key)
        return self._cache[key]

    @torch.inference_mode()
    def _run_tower(self, tile: _Tile) -> Tensor:
        model, mask, (height, width) = self._model, tile.mask, tile.pixels.shape[1:]
        try:
            with shortage_as_memory_error():
                pixels = tile.pixels.to(model.device, model.dtype)[None]
                if mask is None:
                    output = model.get_image_features(pixel_values=pixels)
                else:
                    masks = mask.to(model.device)[None, None]
                    output = model.get_image_features(pixels[None], masks)
        except (ValueError, RuntimeError):
            if height == width == self._side:
                raise
            raise InputError(
                f"becomes {width} by {height} pixels, but the model takes {self._side} by "
                f"{self._side}: its processor's size, crop_size, do_center_crop or "
                "max_image_size is wrong"
            ) from None
        vectors: Tensor = output.pooler_output[0].flatten(0, -2).float().cpu()
        return vectors


def _preprocess(
    processor: Any, effort: Effort, file: bytes, most_tokens: int, like_vllm: bool
) -> tuple[Ids, dict[str, Tensor]]:
    image = image_files.decode(file, like_vllm=like_vllm, effort=effort)
    stop_if_cancelled()
    try:
        with shortage_as_memory_error():
            text = str(processor.image_token)
            inputs = processor(
                text=text, images=[image], add_special_tokens=False, return_tensors="pt"
            )
    except ValueError as error:
        if isinstance(error.__context__, MemoryError):  # transformers wraps it.
            raise MemoryError from None
        raise InputError(f"is refused by the model's processor: {error}") from None
    ids = tuple(inputs["input_ids"][0].tolist())
    names = inputs.keys() & {"pixel_values", _MASK} if len(ids) <= most_tokens else ()
    return ids, {name: inputs[name] for name in names}
