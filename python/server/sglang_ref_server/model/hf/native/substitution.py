"""Hands a model's matrices to the kernels, and takes them back unless it answers as before."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D
from transformers.utils import import_utils

from ....memory import return_to_system
from ...device import shortage_as_memory_error
from . import attention, experts, linear_attention, norms
from .packed import PackedWeight, layer_forward

if TYPE_CHECKING:
    from ...ops.native import NativeOps

_log = logging.getLogger(__name__)

_Owners = list[tuple[nn.Module, str]]  # These are the attributes that name one tied weight.


def substitute(
    model: Any, layers: nn.Module, ops: "NativeOps", is_unchanged: Callable[[], bool]
) -> None:
    """Pack the matrices of `layers`, the embedding and the head.

    `is_unchanged` runs the model, and compares its answer with one from before. An image tower
    stays on torch, since it runs on other threads and the kernels serve one.
    """
    if not torch.cuda.is_available():  # Each mask asks this, and gets a slow C++ exception.
        import_utils.is_cuda_stream_capturing = lambda: False
    owners = _owners(model)
    packed: list[tuple[PackedWeight, _Owners]] = []
    for module, name, is_transposed in list(matrices(model, layers)):
        if not isinstance(weight := getattr(module, name), PackedWeight):
            tied = owners[id(weight)]
            packed.append((stand_in := PackedWeight(weight.data, ops, is_transposed), tied))
            _assign(tied, stand_in)
    modules = {*layers.modules(), model.get_output_embeddings()} - {None}
    replaced = {module: _replacements(module, ops) for module in modules}
    for module, attributes in replaced.items():
        vars(module).update(attributes)

    if not (is_right := _passes(is_unchanged)):
        _log.warning(
            "%s answers differently on %s, so torch runs it", type(model).__name__, ops.name
        )
    # A module's weights go back together, since its substituted forward needs them all packed.
    back = {each for weight, tied in packed if weight.was_unpacked for each, _ in tied}
    if not is_right:
        back = set(model.modules())
    while packed:
        weight, tied = packed.pop()
        if any(module in back for module, _ in tied):
            _assign(tied, nn.Parameter(weight.unpack(), requires_grad=False))
    for module in back & replaced.keys():
        for name in replaced[module]:
            delattr(module, name)
    return_to_system()


def matrices(model: Any, layers: nn.Module) -> Iterator[tuple[nn.Module, str, bool]]:
    """Yield each module and attribute to pack, and whether its matrices are [inputs, outputs]."""
    ends = [("", model.get_input_embeddings()), ("", model.get_output_embeddings())]
    for path, module in (*ends, *layers.named_modules()):
        if isinstance(module, nn.Linear | Conv1D) or (
            isinstance(module, nn.Embedding) and not path
        ):
            if module.weight.ndim == 2 and module.weight.numel():
                yield module, "weight", isinstance(module, Conv1D)
        elif experts.is_fused(module) or (path.endswith("experts") and experts.is_batched(module)):
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3 and weight.numel():
                    yield module, name, getattr(module, "is_transposed", True)


def weight_bytes(model: Any) -> int:
    return sum(getattr(each, "loaded_bytes", each.nbytes) for each in model.parameters())


def _replacements(module: Any, ops: "NativeOps") -> dict[str, Any]:
    """Return the attributes that put a module on the kernels, or spare it needless ops."""
    kind = type(module)
    if "forward" in vars(module):
        return {}
    if kind in (nn.Linear, Conv1D):
        return {"forward": partial(layer_forward, module, kind is Conv1D)}
    if kind is nn.Dropout and not module.training:
        return {"forward": lambda input: input}
    if kind is nn.LayerNorm:
        return {"forward": partial(norms.layer_norm, module)}
    if kind is NewGELUActivation:  # It spells the same formula out in eight ops.
        return {"forward": partial(F.gelu, approximate="tanh")}
    if experts.is_fused(module):
        return {"forward": partial(experts.forward, module)}
    family = norms if "RMSNorm" in kind.__name__ else linear_attention
    if forward := family.forward_on_kernels(module, ops):
        return {"forward": forward}
    return {attention.KERNELS: ops} if "Attention" in kind.__name__ else {}


def _owners(model: Any) -> dict[int, _Owners]:
    owners: dict[int, _Owners] = defaultdict(list)
    for module in model.modules():
        for name, weight in module._parameters.items():
            owners[id(weight)].append((module, name))
    return owners


def _assign(owners: _Owners, weight: Any) -> None:
    for module, name in owners:
        module._parameters[name] = weight


def _passes(is_unchanged: Callable[[], bool]) -> bool:
    try:
        with shortage_as_memory_error(), torch.inference_mode():
            return is_unchanged()
    except MemoryError:
        raise
    except Exception:  # transformers raises every kind.
        _log.debug("the model fails on packed weights", exc_info=True)
        return False
