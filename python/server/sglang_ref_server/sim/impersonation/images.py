"""Images take the tokens that they would in the real model, and a hash stands for their vectors."""

import hashlib
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from ... import image_files
from ...backend import Effort, EncodedTile, HeavyImageError, Ids, InputError, RawTensor
from ...child import Child
from .image_layouts import Layout

_CHILD_BYTES = 3 << 30
_HASHED_ROWS = 256  # This many rows of pixels are copied at a time.


class _Tile(NamedTuple):
    tokens: int
    digest: bytes


class HashedImages:
    """An `ImageEncoder`, which any thread may call. Equal pixels give equal noise."""

    is_two_way = False

    def __init__(self, layout: Layout) -> None:
        self.token_id, self.marker_id, self.join = layout.token_id, layout.marker_id, layout.join
        self._tokens = layout.tokens
        self._in_child = Child(_measure, _CHILD_BYTES)

    def least_tokens(self, file: bytes | None) -> int:
        try:
            size = None if file is None else image_files.read_size(file)
        except HeavyImageError:
            size = None
        if size is None:
            return 1
        # The file may yet be turned upright.
        return min(len(self._tokens(*size)), len(self._tokens(*reversed(size))))

    def preprocess(
        self, file: bytes, most_tokens: int, *, like_vllm: bool, effort: Effort
    ) -> tuple[Ids, list[_Tile]]:
        measure = self._in_child if effort == "heavy" else _measure
        size, digest = measure(file, like_vllm, effort)
        ids = self._tokens(*size)
        return ids, [_Tile(ids.count(self.token_id), digest)] if len(ids) <= most_tokens else []

    def split(
        self, pixel_values: RawTensor, tensors: Mapping[str, RawTensor], places: int
    ) -> list[_Tile]:
        """The caller's processor has expanded the prompt, so all its images fill those places."""
        if not places:
            raise InputError("the prompt has no image tokens")
        digest = hashlib.sha256(pixel_values.data)
        for name in sorted(tensors):
            digest.update(tensors[name].data)
        return [_Tile(places, digest.digest())]

    def encode(self, tile: _Tile) -> EncodedTile:
        row = array("f", array("H", tile.digest[:8]).tolist())
        return EncodedTile(row * tile.tokens, tile.tokens, None)


def _measure(file: bytes, like_vllm: bool, effort: Effort) -> tuple[tuple[int, int], bytes]:
    image = image_files.decode(file, like_vllm=like_vllm, effort=effort)
    digest, (width, height) = hashlib.sha256(repr(image.size).encode()), image.size
    for top in range(0, height, _HASHED_ROWS):
        digest.update(image.crop((0, top, width, min(top + _HASHED_ROWS, height))).tobytes())
    return image.size, digest.digest()
