"""Reads safetensors files as their bytes arrive, with one buffer for each tensor and no other."""

import json
import math
import mmap
import os
from collections.abc import Callable, Generator
from typing import Any, BinaryIO

from ..backend import InputError, RawTensor
from ..memory import require_room

# This maps safetensors' name for a type to torch's name and the bytes of one value.
_FLOATS = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}
_ITEM_BYTES = dict(_FLOATS.values())
_HEADER_BYTES = 16 << 20
# It takes a tensor's name, shape and size in bytes, and raises to refuse the tensor.
Admit = Callable[[str, tuple[int, ...], int], None]


def size_of(name: str, dtype: str, shape: tuple[int, ...]) -> int:
    if dtype not in _ITEM_BYTES:
        raise InputError(f"{name!r:.200} is {dtype!r:.40}, not one of {', '.join(_ITEM_BYTES)}")
    if len(shape) > 8 or min(shape, default=1) < 1:
        raise InputError(f"{name!r:.200} must have values, in at most 8 dimensions")
    return math.prod(shape) * _ITEM_BYTES[dtype]


def blank(dtype: str, shape: tuple[int, ...]) -> RawTensor:
    """Make a zeroed tensor that takes memory as it is filled, and returns it to the system."""
    memory = mmap.mmap(-1, size_of("", dtype, shape), flags=mmap.MAP_PRIVATE)
    return RawTensor(memoryview(memory), shape, dtype)


def stored_ranges(file: BinaryIO) -> dict[str, range]:
    """Return where each tensor's bytes lie in a file, whatever their type."""
    start = 8 + (size := _header_size(file.read(8)))
    try:
        described = json.loads(file.read(size))
        described.pop("__metadata__", None)
        offsets = {name: entry["data_offsets"] for name, entry in described.items()}
        ranges = {name: range(start + low, start + high) for name, (low, high) in offsets.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError("the safetensors header is malformed") from None
    end = file.seek(0, os.SEEK_END)
    if not all(start <= each.start <= each.stop <= end for each in ranges.values()):
        raise InputError("the safetensors bytes are cut short")
    return ranges


class Reader:
    """Collects the tensors of one or more safetensors files that are fed to it in pieces.

    `admit` sees each tensor before any memory is reserved for it. One thread at a time may use a
    reader.
    """

    def __init__(self, admit: Admit) -> None:
        self._tensors: dict[str, RawTensor] = {}
        self._is_between_files = True
        self._targets = _targets(self._tensors, admit)
        self._target = next(self._targets)

    def feed(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            count = min(len(rest), len(self._target))
            self._target[:count], rest = rest[:count], rest[count:]
            self._target, self._is_between_files = self._target[count:], False
            if not self._target:
                self._target = next(self._targets)
                self._is_between_files = isinstance(self._target.obj, _Length)

    def finish(self) -> dict[str, RawTensor]:
        if not self._is_between_files:
            raise InputError("the safetensors bytes are cut short")
        if not self._tensors:
            raise InputError("there are no tensors")
        return self._tensors

    def close(self) -> None:
        """Drop the tensors that are still in the result of `finish`. Any thread may call this."""
        self._tensors.clear()
        self._target = memoryview(b"")


class _Length(bytearray):
    """The buffer for a file's first field. Its type tells the reader that a new file begins."""


def _targets(tensors: dict[str, RawTensor], admit: Admit) -> Generator[memoryview, None, None]:
    """Yield the buffers to fill, in order. Each must be full before the next is asked for."""
    while True:
        yield memoryview(length := _Length(8))
        yield memoryview(header := bytearray(_header_size(length)))
        entries = _entries(header)
        for name, dtype, shape in entries:
            if name in tensors:
                raise InputError(f"{name!r:.200} is sent twice")
            admit(name, shape, size_of(name, dtype, shape))
        require_room(sum(size_of(*entry) for entry in entries))
        for name, dtype, shape in entries:
            tensors[name] = blank(dtype, shape)
            yield memoryview(tensors[name].data)


def _header_size(field: bytes | bytearray) -> int:
    if not 2 <= (size := int.from_bytes(field, "little")) <= _HEADER_BYTES:
        raise InputError(f"this is not safetensors, or its header is over {_HEADER_BYTES} bytes")
    return size


def _entries(header: bytearray) -> list[tuple[str, str, tuple[int, ...]]]:
    """Return each tensor's name, type and shape, in the order of their bytes in the file."""
    entries, end = [], 0
    try:
        described: dict[str, Any] = json.loads(header)
        described.pop("__metadata__", None)
        for name, entry in sorted(described.items(), key=lambda item: item[1]["data_offsets"]):
            shape, stored_as = tuple(entry["shape"]), entry["dtype"]
            if not all(type(length) is int and 0 <= length < 2**32 for length in shape):
                raise ValueError
            dtype = _FLOATS.get(stored_as, (str(stored_as),))[0]
            start, end = end, end + size_of(name, dtype, shape)
            if entry["data_offsets"] != [start, end]:
                raise InputError(
                    f"the data_offsets of {name!r:.200} do not fit its shape and place"
                )
            entries.append((name, dtype, shape))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError("the safetensors header is malformed") from None
    return entries
