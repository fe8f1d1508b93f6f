"""Gives `updates.hot_swap` access to a transformers model's parameters."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ...backend import InputError, NoMemoryError
from ..stored import index_tensors
from ..updates.hot_swap import WeightSource, same_values
from .causal import CausalModel
from .native.packed import PackedWeight
from .weight_names import Place, is_skipped, places_on_disk

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
_Types = dict[Place, torch.dtype]
_Repacked = tuple[list[Any], _Types]


class ModuleWeightStore:
    """The `WeightStore` of a transformers model. It overwrites plain parameters in place.

    A tensor may have its name in memory or one on disk, where it is often a part of a parameter.
    Changes come from the engine's thread. A lock keeps them apart from `guarded` work on other
    threads. `causal` owns the KV pool, and is None for an encoder.
    """

    def __init__(
        self, model: Any, folder: Path, load: Callable[[Path], Any], causal: CausalModel | None
    ) -> None:
        self._load, self._causal = load, causal
        self._parameters = _floats(model)
        self._packed = {n: t for n, t in self._parameters.items() if isinstance(t, PackedWeight)}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._parameters.items()}
        first_names: dict[int, str] = {}
        self._in_memory = {  # Tied names all map to the first of them.
            name: Place((first_names.setdefault(id(tensor), name),), self.shapes[name])
            for name, tensor in self._parameters.items()
        }
        checkpoint = {name: each.shape for name, each in index_tensors(folder).items()}
        self._on_disk = places_on_disk(model, self._in_memory, checkpoint)
        self.disk_shapes = {name: place.shape for name, place in self._on_disk.items()}
        self._skipped = {
            name: checkpoint[name]
            for name in checkpoint.keys() - self.shapes.keys() - self._on_disk.keys()
            if is_skipped(model, name)
        }
        self.disk_shapes |= self._skipped
        # These are the types in which each parameter, or each of its parts, last arrived.
        self._types = {
            name: {self._in_memory[name]: self._parameters[name].dtype} for name in self.names()
        }
        self._has_warned = False
        self._in_use, self._is_dropped = threading.Lock(), False
        self.on_change: Callable[[], None] = lambda: None

    def guarded(self, work: Callable[P, T]) -> Callable[P, T]:
        """Wrap work that runs the model beside the engine's thread, so no update overlaps it."""

        def run(*arguments: P.args, **options: P.kwargs) -> T:
            with self._in_use:
                if self._is_dropped:
                    raise NoMemoryError("the server has released its memory for weights")
                return work(*arguments, **options)

        return run

    def load_folder(self, folder: Path) -> dict[str, Tensor]:
        """Load through transformers, whose names for parameters may differ from the files'."""
        tensors = _floats(self._load(folder))
        return {name: tensors[name].data for name in self.names()}

    def names(self) -> Collection[str]:
        return {place.owners[0] for place in self._in_memory.values()}

    def read_weight(self, name: str) -> Tensor:
        if name in self._skipped:
            raise InputError(f"the model does not keep {name}")
        place = self._in_memory.get(name) or self._on_disk[name]
        dtype = self._types[place.owners[0]].get(place) or self._common_type(place.owners)
        values = place.read(self._parameters)
        return values.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    def read_as_held(self, name: str) -> Tensor:
        return self.read_weight(name)

    def read_updated(self, names: Iterable[str], update: Mapping[str, Tensor]) -> Iterable[Tensor]:
        parts = self._by_owner(update)
        for name in names:
            if name in parts and not parts[name][0][0].cut:
                yield parts[name][0][1]
            else:
                yield self._patched([name], parts.get(name, []))[name]

    def settle_names(self, tensors: dict[str, Tensor]) -> Collection[str]:
        """Leave for each parameter either one whole tensor, or views that do not overlap."""
        if skipped := sorted(tensors.keys() & self._skipped.keys()):
            if not self._has_warned:
                _log.warning("an update has %s, which the model does not use", skipped[0])
            self._has_warned = True
            for name in skipped:
                del tensors[name]
        given: dict[Place, str] = {}
        for name in list(tensors):
            first = given.setdefault(self._place(name, tensors[name]), name)
            if first != name and not same_values(tensors[first], tensors.pop(name)):
                raise InputError(f"{name} and {first} are tied, or name one weight, but differ")
        sharing: dict[str, dict[Place, str]] = defaultdict(dict)
        for place, name in given.items():
            for owner in place.owners:
                sharing[owner][place] = name
        for places in sharing.values():
            if len({place.cut for place in places}) > 1 or any(place.index for place in places):
                owners = sorted({owner for place in places for owner in place.owners})
                self._join(owners, {k: v for o in owners for k, v in sharing[o].items()}, tensors)
                for owner in owners:
                    sharing[owner].clear()
        return self.names()

    def _join(
        self, owners: list[str], given: Mapping[Place, str], tensors: dict[str, Tensor]
    ) -> None:
        """Replace tensors that may overlap with whole parameters, if they agree."""
        parts = [(place, tensors.pop(name)) for place, name in given.items()]
        wholes = self._patched(owners, parts)
        for place, values in parts:
            if not same_values(place.read(wholes), values):
                other = next(name for each, name in given.items() if each.cut != place.cut)
                raise InputError(f"{given[place]} and {other} share values, but differ")
        for owner, whole in wholes.items():
            as_sent = whole.to(_promoted(values.dtype for _, values in parts))
            tensors[owner] = as_sent if same_values(as_sent, whole) else whole

    def prepare_weights(self, source: WeightSource, names: Collection[str]) -> Callable[[], None]:
        given = [name for name in self.shapes | self.disk_shapes if name in source]
        plain: list[str] = []
        packed: dict[str, list[str]] = defaultdict(list)
        for name in given:
            owner = (self._in_memory.get(name) or self._on_disk[name]).owners[0]
            (packed[owner] if owner in self._packed else plain).append(name)
        repacked = {owner: self._repack(owner, source, parts) for owner, parts in packed.items()}
        return partial(self._overwrite, source, plain, repacked)

    def _repack(self, owner: str, source: WeightSource, names: Collection[str]) -> _Repacked:
        """A packed weight's type depends on its values, so it cannot be overwritten in place."""
        parts = [(self._place(name, tensor := source.read(name)), tensor) for name in names]
        whole = self._patched([owner], parts)[owner] if parts[0][0].cut else parts[0][1]
        return self._packed[owner].pack(whole), {place: tensor.dtype for place, tensor in parts}

    def _overwrite(
        self, source: WeightSource, names: Collection[str], repacked: Mapping[str, _Repacked]
    ) -> None:
        arrived: dict[str, _Types] = defaultdict(dict)
        with self._in_use:
            for owner, (matrices, types) in repacked.items():
                self._packed[owner].matrices = matrices
                if not self._is_dropped:
                    arrived[owner] = types
            for name in names:
                place = self._place(name, tensor := source.read(name))
                parameter = self._parameters[place.owners[0]]
                if self._is_dropped:
                    parameter.untyped_storage().resize_(parameter.nbytes)
                else:
                    arrived[place.owners[0]][place] = tensor.dtype
                place.write(self._parameters, tensor)
            for owner, types in arrived.items():
                self._types[owner] = self._retyped(owner, self._types[owner], types)
            self._is_dropped = False
            self.on_change()

    def _place(self, name: str, tensor: Tensor) -> Place:
        is_as_in_memory = tensor.shape == self.shapes.get(name)
        return self._in_memory[name] if is_as_in_memory else self._on_disk[name]

    def _by_owner(self, update: Mapping[str, Tensor]) -> dict[str, list[tuple[Place, Tensor]]]:
        parts = defaultdict(list)
        for name, tensor in update.items():
            place = self._place(name, tensor)
            parts[place.owners[0]].append((place, tensor))
        return parts

    def _patched(
        self, owners: Iterable[str], parts: Iterable[tuple[Place, Tensor]]
    ) -> dict[str, Tensor]:
        wholes = {n: self._parameters[n].to("cpu", torch.float32, copy=True) for n in owners}
        for place, values in parts:
            place.write(wholes, values)
        return wholes

    def _retyped(self, owner: str, old: _Types, new: _Types) -> _Types:
        """Keep the types of one cut's parts, and one for the rest until the parts cover it all."""
        cut = next(iter(new)).cut
        types = {place: dtype for place, dtype in old.items() if place.cut == cut} | new
        if sum(math.prod(place.shape) for place in types) < self._parameters[owner].numel():
            rest = (dtype for place, dtype in old.items() if place.cut != cut)
            types[self._in_memory[owner]] = _promoted(rest)
        return types

    def _common_type(self, owners: Iterable[str]) -> torch.dtype:
        return _promoted(dtype for owner in owners for dtype in self._types[owner].values())

    def drop_weights(self) -> None:
        with self._in_use:
            self._is_dropped = True
            for tensor in self._parameters.values():
                if isinstance(tensor, PackedWeight):
                    tensor.matrices = []
                else:
                    tensor.untyped_storage().resize_(0)

    def allocate_kv(self) -> None:
        if self._causal is not None:
            self._causal.allocate_kv()

    def free_kv(self) -> None:
        if self._causal is not None:
            self._causal.free_kv()


def detach_from_checkpoint(model: Any) -> None:
    """Copy each parameter. A view of the checkpoint could change, and could not be freed."""
    for tensor in {id(each): each for each in _floats(model).values()}.values():
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def _promoted(types: Iterable[torch.dtype]) -> torch.dtype:
    return reduce(torch.promote_types, types)


def _floats(model: Any) -> dict[str, Tensor]:
    tensors = model.state_dict(keep_vars=True).items()
    return {
        name: tensor for name, tensor in tensors if tensor.is_floating_point() and tensor.numel()
    }
