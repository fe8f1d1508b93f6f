"""The other names that transformers has for a model's tensors.

We store each expert's matrices under their names on disk. In memory, transformers fuses a layer's
experts into two tensors, and those are the names that trainers send and that checksums cover. The
checkpoint of a model without its head lacks the prefix of each name.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...backend import InputError
from ...config import StartupError
from ..ops import q8
from ..stored import Stored
from ..updates.hot_swap import WeightSource, WeightStore, same_values
from .architecture import Architecture

_PREFIX = "model."


class Fused(NamedTuple):
    """A tensor whose values are those of equally large matrices, one after another."""

    shape: tuple[int, int, int]
    parts: list[str]

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        row_shape = whole.shape[1:] if q8.is_packed(whole) else self.shape[2:]
        matrices = whole.reshape(len(self.parts), -1, *row_shape).unbind()
        return dict(zip(self.parts, matrices, strict=True))

    def take(self, part: str, read: Callable[[], Tensor], waiting: dict[str, Tensor]) -> Tensor:
        """Return one matrix. The others wait, since reading the whole may dequantise it."""
        if part not in waiting:
            waiting |= self.split(read())
        return waiting.pop(part)

    def join(self, matrices: Iterable[Tensor]) -> Tensor:
        listed = list(matrices)
        common = reduce(torch.promote_types, (matrix.dtype for matrix in listed))
        return torch.cat([matrix.to("cpu", common) for matrix in listed]).view(self.shape)


def fused_tensors(architecture: Architecture) -> dict[str, Fused]:
    if (mixture := architecture.mixture) is None:
        return {}
    count, hidden, size = mixture.experts, architecture.hidden_size, mixture.expert_size
    shapes = {"gate_up": (count, 2 * size, hidden), "down": (count, hidden, size)}
    fused = {}
    for layer in mixture.layers:
        products = architecture.products(layer)
        for kind, shape in shapes.items():
            parts = [f"{m}.weight" for index in range(count) for m in products[f"{kind}.{index}"]]
            fused[f"model.layers.{layer}.mlp.experts.{kind}_proj"] = Fused(shape, parts)
    return fused


def under_our_names(found: Mapping[str, Stored], architecture: Architecture) -> dict[str, Stored]:
    """List a checkpoint's tensors with their prefix, and with each expert's matrices apart."""
    fused, shapes = fused_tensors(architecture), architecture.tensor_shapes()
    missing = (shapes.keys() | fused.keys()) - found.keys()
    tensors = {_PREFIX + n if _PREFIX + n in missing else n: each for n, each in found.items()}
    for name, (shape, parts) in fused.items():
        if name in tensors and parts[0] not in tensors:
            whole = tensors.pop(name)
            if whole.shape != shape:
                raise StartupError(
                    f"{name} has shape {whole.shape}, but config.json implies {shape}"
                )
            waiting: dict[str, Tensor] = {}
            for part in parts:
                read = partial(fused[name].take, part, whole.read, waiting)
                tensors[part] = Stored(shapes[part], whole.dtype, read)
    return tensors


class _Store(WeightStore, Protocol):
    @property
    def types(self) -> Mapping[str, torch.dtype]:
        """The type that each stored tensor arrived in."""


class TransformersNames:
    """A `WeightStore` with all of transformers' names, around one that knows only ours."""

    def __init__(self, store: _Store, architecture: Architecture) -> None:
        self._store, self._fused = store, fused_tensors(architecture)
        self._owners = {part: name for name, each in self._fused.items() for part in each.parts}
        known = {**store.shapes, **{name: each.shape for name, each in self._fused.items()}}
        self._full_names = {n.removeprefix(_PREFIX): n for n in known if n.startswith(_PREFIX)}
        self.shapes = {name: shape for name, shape in known.items() if name not in self._owners}
        self.disk_shapes = {name: known[name] for name in self._owners}
        self.disk_shapes |= {bare: known[name] for bare, name in self._full_names.items()}
        self._released_types: Mapping[str, torch.dtype] = {}

    def load_folder(self, folder: Path) -> dict[str, Tensor]:
        return self._store.load_folder(folder)

    def names(self) -> Collection[str]:
        return self._as_fused(self._store.names())

    def read_weight(self, name: str) -> Tensor:
        name = self._full_names.get(name, name)
        if fused := self._fused.get(name):
            return fused.join(map(self._store.read_weight, fused.parts))
        return self._store.read_weight(name)

    def read_as_held(self, name: str) -> Tensor:
        if (fused := self._fused.get(name)) is None:
            return self._store.read_as_held(name)
        parts = list(map(self._store.read_as_held, fused.parts))
        if all(map(q8.is_packed, parts)):
            return torch.cat(parts)
        return fused.join(map(q8.as_floats, parts))

    def read_updated(self, names: Iterable[str], update: Mapping[str, Tensor]) -> Iterable[Tensor]:
        for name in names:
            if fused := self._fused.get(name):
                yield fused.join(self._store.read_updated(fused.parts, update))
            else:
                yield from self._store.read_updated([name], update)

    def settle_names(self, tensors: dict[str, Tensor]) -> Collection[str]:
        given_as: dict[str, str] = {}
        for name in [each for each in tensors if each not in self._store.shapes]:
            full, tensor = self._full_names.get(name, name), tensors.pop(name)
            parts = self._fused[full].split(tensor) if full in self._fused else {full: tensor}
            for part, values in parts.items():
                if part not in tensors:
                    tensors[part], given_as[part] = values, name
                elif not same_values(tensors[part], values):
                    other = given_as.get(part, part)
                    raise InputError(f"{name} and {other} share values, but differ")
        return self._as_fused(self._store.settle_names(tensors))

    def prepare_weights(self, source: WeightSource, names: Collection[str]) -> Callable[[], None]:
        parts = _Parts(source, self._fused, self._owners, self._released_types)
        return self._store.prepare_weights(parts if self._fused else source, names)

    def drop_weights(self) -> None:
        self._released_types = self._store.types or self._released_types
        self._store.drop_weights()

    def allocate_kv(self) -> None:
        self._store.allocate_kv()

    def free_kv(self) -> None:
        self._store.free_kv()

    def _as_fused(self, names: Iterable[str]) -> Collection[str]:
        return dict.fromkeys(self._owners.get(name, name) for name in names).keys()


class _Parts:
    """A `WeightSource` that splits the fused tensors of another, as released weights have them.

    Fusing widened the matrices to one type, so each gets its own again.
    """

    def __init__(
        self,
        source: WeightSource,
        fused: Mapping[str, Fused],
        owners: Mapping[str, str],
        types: Mapping[str, torch.dtype],
    ) -> None:
        self._source, self._fused, self._types = source, fused, types
        self._owners = {part: owner for part, owner in owners.items() if owner in source}
        self._waiting: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._owners or name in self._source

    def read(self, name: str) -> Tensor:
        if (owner := self._owners.get(name)) is None:
            return self._source.read(name)
        part = self._fused[owner].take(name, partial(self._source.read, owner), self._waiting)
        return part if q8.is_packed(part) else part.to(self._types[name])
