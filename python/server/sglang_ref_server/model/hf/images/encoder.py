"""Turns images into the vectors that stand at a prompt's image tokens."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .... import image_files
from ....backend import Effort, EncodedTile, HeavyImageError, Ids, InputError, RawTensor
from ....cancellation import stop_if_cancelled
from ....child import Child
from ....config import StartupError
from ...device import shortage_as_memory_error
from ...transfer import as_tensor, to_floats
from ..loading import load_processor
from .families import FAMILIES
from .family import PIXELS, Family, Tile

_CACHED_VALUES = 16 << 20
_CHILD_BYTES = 3 << 30  # The largest image takes about half of this.


class ImageEncoder:
    """The `ImageEncoder` of a transformers model.

    It encodes each tile alone, so a tile's vectors depend on no other and can be cached. `guarded`
    keeps that apart from changes of the weights, which must clear the cache.
    """

    def __init__(self, model: Any, folder: Path, guarded: Callable[[Any], Any]) -> None:
        if (kind := model.config.model_type) not in FAMILIES:
            raise StartupError(f"the images of model_type {kind!r} are not supported")
        self._model = model
        self.family = FAMILIES[kind](model.config, partial(load_processor, folder))
        self.token_id, self.marker_id = self.family.token_id, self.family.marker_id
        if (last := max(self.token_id, self.marker_id)) >= len(model.get_input_embeddings().weight):
            raise StartupError(f"config.json: the image token {last} is outside the vocabulary")
        self.is_two_way, self.join = self.family.is_two_way, self.family.join
        self._cache: OrderedDict[bytes, EncodedTile] = OrderedDict()
        self._cached_values = 0
        self._vectors: Callable[[bytes, Tile], EncodedTile] = guarded(self._cached)
        self._on_thread = partial(_preprocess, self.family)
        self._in_child = Child(self._on_thread, _CHILD_BYTES)
        for layers in set(model.modules()) - set(model.get_decoder().modules()):
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: stop_if_cancelled())

    def clear_cache(self) -> None:
        self._cache.clear()
        self._cached_values = 0

    def least_tokens(self, file: bytes | None) -> int:
        try:
            size = None if file is None else image_files.read_size(file)
        except HeavyImageError:
            size = None
        return self.family.least_tokens(size)

    def preprocess(
        self, file: bytes, most_tokens: int, *, like_vllm: bool, effort: Effort
    ) -> tuple[Ids, list[Tile]]:
        with shortage_as_memory_error():
            run = self._in_child if effort == "heavy" else self._on_thread
            ids, tensors = run(effort, file, most_tokens, like_vllm)
            if not tensors:
                return ids, []
            if not (tiles := self.family.tiles(tensors[PIXELS], tensors)):
                raise InputError("is all zeros once normalised, which the model takes for padding")
        share = ids.count(self.token_id) // len(tiles)
        return ids, [tile._replace(tokens=tile.tokens or share) for tile in tiles]

    def split(
        self, pixel_values: RawTensor, tensors: Mapping[str, RawTensor], places: int
    ) -> list[Tile]:
        if unknown := tensors.keys() - self.family.tensor_names:
            raise InputError(f"this model takes no {min(unknown)[:80]!r}", "tensors")
        pixels = as_tensor(pixel_values)
        extras = {name: as_tensor(raw) for name, raw in tensors.items()}
        with shortage_as_memory_error():
            self.family.check(pixels, extras)
            if not pixels.is_floating_point():
                raise InputError(f"must hold normalised floats, got {pixel_values.dtype}")
            tiles = self.family.tiles(pixels, extras)
        if not tiles:
            raise InputError("holds only padding")
        if (tokens := sum(tile.tokens or 0 for tile in tiles)) > places:
            raise InputError(f"the prompt has {places} image tokens, but the images fill {tokens}")
        return tiles

    def encode(self, tile: Tile) -> EncodedTile:
        key = hashlib.sha256(repr(tile.pixels.shape).encode())
        with shortage_as_memory_error():
            tile = tile._replace(pixels=tile.pixels.float())
            for part in (tile.pixels, tile.extra):
                key.update(b"" if part is None else part.numpy().tobytes())
            encoded = self._vectors(key.digest(), tile)
        if tile.tokens not in (None, encoded.tokens):
            problem = f"fills {encoded.tokens} tokens a tile, but the model's processor leaves"
            raise InputError(f"{problem} {tile.tokens}: its {self.family.count_keys} is wrong")
        return encoded

    def _cached(self, key: bytes, tile: Tile) -> EncodedTile:
        if key not in self._cache:
            vectors = self._run_tower(tile)
            if not vectors.isfinite().all():
                raise InputError("has values that are too large, or not numbers")
            while self._cache and self._cached_values + vectors.numel() > _CACHED_VALUES:
                self._cached_values -= len(self._cache.popitem(last=False)[1].values)
            self._cache[key] = EncodedTile(to_floats(vectors), len(vectors), tile.grid)
            self._cached_values += vectors.numel()
        self._cache.move_to_end(key)
        return self._cache[key]

    @torch.inference_mode()
    def _run_tower(self, tile: Tile) -> Tensor:
        model = self._model
        extra = None if tile.extra is None else tile.extra.to(model.device)
        tile = tile._replace(pixels=tile.pixels.to(model.device, model.dtype), extra=extra)
        return self.family.run_tower(model, tile).float().cpu()


def _preprocess(
    family: Family, effort: Effort, file: bytes, most_tokens: int, like_vllm: bool
) -> tuple[Ids, dict[str, Tensor]]:
    image = image_files.decode(file, like_vllm=like_vllm, effort=effort)
    stop_if_cancelled()
    try:
        with shortage_as_memory_error():
            ids, tensors = family.process(image)
    except InputError:
        raise
    except ValueError as error:
        if isinstance(error.__context__, MemoryError):  # transformers wraps it.
            raise MemoryError from None
        raise InputError(f"is refused by the model's processor: {error}") from None
    names = tensors.keys() & {PIXELS, *family.tensor_names} if len(ids) <= most_tokens else ()
    return ids, {name: tensors[name] for name in names}
