"""Torch tensors and numpy arrays as safetensors bytes, without importing any of the three."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from sglang_scheduler._checks import check_text
from sglang_scheduler.training import Tensors

Safetensors: TypeAlias = bytes | bytearray | memoryview

# A piece is far below gRPC's usual limit, and small enough to stay in a CPU's cache.
PIECE_BYTES = 1 << 20
# This maps a type's name in torch and numpy to its name in safetensors and its size in bytes.
_FLOATS = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
}


@dataclass(frozen=True, slots=True)
class Named:
    """A caller's tensor or array with its name. The values are not copied."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: Any

    def dense(self) -> Any:
        """Return the values row-major, little-endian and detached, copying only if need be."""
        values = self.values
        if hasattr(values, "detach"):
            return values.detach().contiguous()
        return values.astype(values.dtype.newbyteorder("<"), order="C", copy=False)

    def raw(self) -> memoryview:
        flat = self.dense().reshape(-1)
        if hasattr(flat, "detach"):
            # numpy has no bfloat16, so it gets bytes. Whoever made the tensor has imported torch.
            return memoryview(flat.cpu().view(sys.modules["torch"].uint8).numpy())
        return memoryview(flat.view("uint8"))


def named(tensors: Tensors) -> Iterator[Named]:
    if isinstance(tensors, str | Safetensors) or not isinstance(tensors, Iterable):
        raise TypeError(
            "tensors must be a mapping such as model.state_dict(), or (name, tensor) pairs, "
            f"got {type(tensors).__name__}"
        )
    return map(_named, tensors.items() if isinstance(tensors, Mapping) else tensors)


def pieces(tensors: Tensors | Safetensors, *, one_file: bool = False) -> Iterator[bytes]:
    """Return pieces of safetensors files, back to back. Values are read only when due."""
    if isinstance(tensors, Safetensors):
        return _cut([memoryview(tensors).cast("B")])
    if one_file or isinstance(tensors, Mapping):
        # With one header, a wrong name or shape is refused before any values travel.
        return _cut(_file(list(named(tensors))))
    # Each tensor gets a file, because a generator may make it only when it is due.
    return _cut(part for tensor in named(tensors) for part in _file([tensor]))


def _named(pair: object) -> Named:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"tensors must hold (name, tensor) pairs, got {type(pair).__name__}")
    name, values = check_text("a tensor's name", pair[0]), pair[1]
    if not (hasattr(values, "detach") or hasattr(values, "__array_interface__")):
        raise TypeError(
            f"{name} must be a torch tensor or a numpy array, got {type(values).__name__}"
        )
    dtype = getattr(values.dtype, "name", str(values.dtype)).removeprefix("torch.")
    if dtype not in _FLOATS:
        raise TypeError(f"the type of {name} must be one of {', '.join(_FLOATS)}, got {dtype}")
    return Named(name, dtype, tuple(values.shape), values)


def _file(tensors: list[Named]) -> Iterator[memoryview]:
    entries: dict[str, object] = {}
    end = 0
    for tensor in tensors:
        if tensor.name in entries:
            raise ValueError(f"tensors has {tensor.name} twice")
        stored_as, item_bytes = _FLOATS[tensor.dtype]
        start, end = end, end + item_bytes * math.prod(tensor.shape)
        entries[tensor.name] = {
            "dtype": stored_as,
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    yield memoryview(len(header).to_bytes(8, "little") + header)
    for tensor in tensors:
        yield tensor.raw()


def _cut(parts: Iterable[memoryview]) -> Iterator[bytes]:
    """Each part is copied before the next is asked for, so its maker may reuse the memory."""
    held = bytearray()
    for part in parts:
        while len(part) >= (room := PIECE_BYTES - len(held)):
            yield b"".join((held, part[:room]))
            held, part = bytearray(), part[room:]
        held += part
    if held:
        yield bytes(held)
