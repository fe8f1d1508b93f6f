"""Lets SGLang run on a CPU without its compiled kernels. Python imports this file as it starts."""

import functools
import importlib.metadata
import os
import pkgutil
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
    """It names a CPU kernel for grammar masks that it never defines. It gets xgrammar's own."""
    apply_mask = importlib.import_module("xgrammar").apply_token_bitmask_inplace
    backend.XGrammarGrammar.apply_vocab_mask_cpu = staticmethod(apply_mask)


def leave_unpinned(module: Any) -> None:
    """LoRA pins its tensors for copying to a GPU, which torch refuses where there is none."""
    torch = module.torch
    torch.Tensor.pin_memory = lambda tensor: tensor
    module.torch = ModuleType("torch")
    module.torch.__getattr__ = lambda name: getattr(torch, name)
    for name in ("tensor", "zeros"):
        setattr(module.torch, name, with_keywords(getattr(torch, name), pin_memory=False))


def keep_store_in_a_file(distributed: Any) -> None:
    """Later releases read this variable themselves."""
    store = os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"]
    distributed.init_process_group = with_keywords(
        distributed.init_process_group, init_method=store
    )


def skip_other_models(pkgutil: Any) -> None:
    """Later releases read this variable themselves."""
    names = os.environ["SGLANG_DISABLED_MODEL_ARCHS"].split(",")
    skipped, listed = {f"sglang.srt.models.{name}" for name in names}, pkgutil.iter_modules
    pkgutil.iter_modules = lambda *a, **k: (m for m in listed(*a, **k) if m.name not in skipped)


def keep_own_layers() -> None:
    """Without AMX it swaps its own layers for vLLM's. It is handed its own, which run on torch."""
    for kind in ("activation", "layernorm"):
        theirs: Any = ModuleType(f"vllm.model_executor.layers.{kind}")
        theirs.__getattr__ = functools.partial(own_layer, kind)
        sys.modules[theirs.__name__] = theirs


def own_layer(kind: str, name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(sys.modules[f"sglang.srt.layers.{kind}"], name)


def with_keywords(function: Callable[..., object], **fixed: object) -> Callable[..., object]:
    return lambda *arguments, **keywords: function(*arguments, **keywords | fixed)


def after_import(name: str, amend: Callable[[Any], None]) -> None:
    finders.insert(0, AfterImport(name, amend))


version = importlib.metadata.version("sglang")
finders: list[Any] = sys.meta_path
finders.append(AbsentKernels())
after_import("sglang.srt.lora.backend.torch_backend", leave_unpinned)
if version == "1.0.1":
    after_import("sglang.srt.lora.layers", leave_unpinned)
if version in ("0.5.3", "0.5.9"):
    after_import("sglang.srt.constrained.xgrammar_backend", add_cpu_mask)
if version == "0.5.3":
    after_import("torch.distributed", keep_store_in_a_file)
    skip_other_models(pkgutil)
    keep_own_layers()
    for unused in ("vllm._custom_ops", "torchao.quantization", "torchao.quantization.observer"):
        sys.modules[unused] = Absent(unused)
