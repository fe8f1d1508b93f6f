"""Reads a GGUF file's metadata and its table of tensors.

The `gguf` library gives the types and their arithmetic. Its reader is not used, since it needs the
whole file on disk, believes every count, and makes two arrays for each token of a vocabulary.
"""

import functools
import math
import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ...config import StartupError

# The largest vocabularies take about 15 MiB, in a million values.
MAX_HEADER_BYTES = 128 << 20
MAX_VALUES = 1 << 22
MAX_ENTRIES = 1 << 16  # This bounds the keys, and also the tensors.
FLOAT_TYPES = ("F32", "F16", "BF16")

_STRING, _ARRAY = 8, 9
# These are the codes of `struct` for GGUF's other types of value.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_DIMENSIONS = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorInfo:
    """Where a tensor lies. Its rows follow one another, and each is a whole number of blocks."""

    file: str
    offset: int
    size: int
    shape: tuple[int, ...]  # The order is torch's, which is the reverse of the file's.
    ggml_type: str


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class Unreadable(Exception):
    """Says what is wrong with a GGUF model. Whoever catches it knows the model's name."""


def library() -> Any:
    try:
        import gguf
    except ImportError:
        raise StartupError("a GGUF file needs the gguf package. Run: pip install gguf") from None
    return gguf


def dequantise(blocks: "np.ndarray[Any, Any]", ggml_type: str) -> "np.ndarray[Any, Any]":
    """Turn rows of packed bytes into rows of float32."""
    gguf = library()
    with np.errstate(all="ignore"):
        return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[ggml_type]))


def read_header(stream: IO[bytes], file: str) -> Header:
    """Read from the start of the stream, and check that every tensor lies within it."""
    size = stream.seek(0, 2)
    stream.seek(0)
    if (magic := stream.read(4)) != b"GGUF":
        if magic + stream.read(19) == b"version https://git-lfs":
            raise Unreadable("it is a Git LFS pointer; run `git lfs pull`")
        raise Unreadable("it is not a GGUF file")
    cursor = _Cursor(stream, size)
    if (version := cursor.number("I")) not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise Unreadable(f"it is {kind}; only little-endian versions 2 and 3 are read")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise _damaged(f"it claims more than {MAX_ENTRIES} keys or tensors")
    metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    rows = [cursor.tensor_row() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise _damaged("general.alignment is not a positive integer")
    start = end = cursor.position + -cursor.position % alignment
    tensors = {}
    for offset, name, shape, type_id in sorted(rows):
        ggml_type, block_values, block_bytes = _describe_type(type_id)
        if name in tensors or 0 in shape or shape[-1] % block_values or start + offset < end:
            raise _damaged(f"the entry of tensor {name!r:.80} is impossible")
        length = math.prod(shape) // block_values * block_bytes
        tensors[name] = TensorInfo(
            file=file, offset=start + offset, size=length, shape=shape, ggml_type=ggml_type
        )
        end = start + offset + length
    if tensors and end > size:
        raise _damaged(f"its tensors need {end} bytes, and it has {size}")
    return Header(metadata, tensors)


@functools.cache
def _describe_type(type_id: int) -> tuple[str, int, int]:
    """Return the type's name, and the values and bytes in one of its blocks."""
    gguf = library()
    try:
        kind = gguf.GGMLQuantizationType(type_id)
    except ValueError:
        raise Unreadable(f"it has tensors of the unknown GGML type {type_id}") from None
    values, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        if kind.name == "NVFP4":  # Its blocks lack a scale that other tensors hold.
            raise NotImplementedError
        dequantise(np.zeros((1, size), np.uint8), kind.name)
    except NotImplementedError:
        raise Unreadable(f"it has tensors of GGML type {kind.name}, which is not served") from None
    return kind.name, values, size


class _Cursor:
    """Reads a header's fields in order. It checks each length before it allocates for it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size
        self._values = 0
        self.position = stream.tell()

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._list(kind, 1)[0]
        return self._list(self.number("I"), self.number("Q"))

    def tensor_row(self) -> tuple[int, str, tuple[int, ...], int]:
        name, rank = self.string(), self.number("I")
        if not 0 < rank <= _MAX_DIMENSIONS:
            raise _damaged(f"tensor {name!r:.80} has {rank} dimensions")
        shape, type_id = self._numbers("Q", rank)[::-1], self.number("I")
        return self.number("Q"), name, shape, type_id

    def _list(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if self._values > MAX_VALUES:
            raise _damaged(f"its metadata claims more than {MAX_VALUES} values")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _damaged(f"its metadata has a value of type {kind}")
        return list(self._numbers(_NUMBERS[kind], count))

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, length: int) -> bytes:
        self.position += length
        if self._size >= self.position > MAX_HEADER_BYTES:
            raise _damaged(f"its header claims more than {MAX_HEADER_BYTES} bytes")
        if self.position > self._size or len(data := self._stream.read(length)) < length:
            raise _damaged("its header runs past its end")
        return data


def _damaged(detail: str) -> Unreadable:
    return Unreadable(f"it is damaged or cut short ({detail})")
