"""Gives `updates.hot_swap` access to a transformers model's parameters."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ...backend import InputError, NoMemoryError
from ..updates.hot_swap import WeightSource
from .causal import CausalModel

P = ParamSpec("P")
T = TypeVar("T")


class ModuleWeightStore:
    """The `WeightStore` of a transformers model. It overwrites parameters in place.

    Changes come from the engine's thread. A lock keeps them apart from `guarded` work on other
    threads. `causal` owns the KV pool, and is None for an encoder.
    """

    def __init__(self, model: Any, load: Callable[[Path], Any], causal: CausalModel | None) -> None:
        self._load, self._causal = load, causal
        self._parameters = _floats(model)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._parameters.items()}
        first_names: dict[int, str] = {}
        self._owners = {  # Tied names all map to the first of them.
            name: first_names.setdefault(id(tensor), name)
            for name, tensor in self._parameters.items()
        }
        self._types: dict[str, torch.dtype] = {}  # Each updated weight arrived in this type.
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
        return set(self._owners.values())

    def read_weight(self, name: str) -> Tensor:
        tensor = self._parameters[name]
        return tensor.to("cpu", self._types.get(self._owners[name], tensor.dtype), copy=True)

    def settle_ties(self, tensors: dict[str, Tensor]) -> Collection[str]:
        for name in list(tensors):
            if (owner := self._owners[name]) != name:
                alias = tensors.pop(name)
                if not torch.equal(tensors.setdefault(owner, alias).float(), alias.float()):
                    raise InputError(f"{name} and {owner} are tied, but differ")
        return self.names()

    def prepare_weights(self, source: WeightSource, names: Collection[str]) -> Callable[[], None]:
        return partial(self._overwrite, source, names)

    def _overwrite(self, source: WeightSource, names: Collection[str]) -> None:
        with self._in_use:
            for name in filter(source.__contains__, names):
                tensor, parameter = source.read(name), self._parameters[name]
                if self._is_dropped:
                    parameter.untyped_storage().resize_(parameter.nbytes)
                parameter.copy_(tensor)
                self._types[name] = tensor.dtype
            self._is_dropped = False
            self.on_change()

    def drop_weights(self) -> None:
        with self._in_use:
            self._is_dropped = True
            for tensor in self._parameters.values():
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


def _floats(model: Any) -> dict[str, Tensor]:
    tensors = model.state_dict(keep_vars=True).items()
    return {
        name: tensor for name, tensor in tensors if tensor.is_floating_point() and tensor.numel()
    }
