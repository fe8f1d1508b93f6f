"""Lets SGLang run on a CPU without its compiled kernels. Python imports this file as it starts."""

import importlib.metadata
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn


class Absent(ModuleType):
    """Any name can be imported from it. Calling one raises, so a stub never computes anything."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"{self.__name__} is a compiled kernel, which this CPU lacks")


class AbsentKernels:
    """Finds and loads sgl_kernel and its modules as `Absent`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # SGLang has its own fallback for scalar_type, if the import fails.
        if name.partition(".")[0] != "sgl_kernel" or name == "sgl_kernel.scalar_type":
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class AfterImport:
    """Calls a function with one module, as soon as that has been imported."""

    def __init__(self, name: str, amend: Callable[[Any], None]) -> None:
        self._name, self._amend = name, amend

    def find_spec(self, name: str, path: Any, *_: object) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_amend(module: ModuleType) -> None:
            load(module)
            self._amend(module)

        spec.loader.exec_module = load_and_amend
        return spec  # type: ignore[no-any-return]


def add_cpu_mask(backend: Any) -> None:
    """0.5.9 names a CPU kernel for grammar masks that it never defines. It gets xgrammar's own."""
    apply_mask = importlib.import_module("xgrammar").apply_token_bitmask_inplace
    backend.XGrammarGrammar.apply_vocab_mask_cpu = staticmethod(apply_mask)


finders: list[Any] = sys.meta_path
finders.append(AbsentKernels())
if importlib.metadata.version("sglang") == "0.5.9":
    finders.insert(0, AfterImport("sglang.srt.constrained.xgrammar_backend", add_cpu_mask))
