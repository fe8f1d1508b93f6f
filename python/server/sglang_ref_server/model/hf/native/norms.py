"""Replaces the norms of transformers' models, most of which are spelled out in small ops."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

if TYPE_CHECKING:
    from ...ops.native import NativeOps

# A form says whether the scale is one more than the weight, and whether a SiLU gate follows.
_FORMS = ((False, False), (True, False), (False, True))


def forward_on_kernels(module: Any, ops: "NativeOps") -> Any:
    """Return a forward for a norm of a known form, or None. Names do not tell forms apart."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    tensors = {name: each.ndim for name, each in module.state_dict().items()}
    if tensors != {"weight": 1} or "weight" not in module._parameters or type(eps) is not float:
        return None
    # The weight is random too, since the form must still hold after an update.
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    width = len(module.weight)
    weight, gate = draw(width), draw(3, width)
    x = draw(3, width) * torch.tensor([[eps**0.5], [1], [1e4]])
    for adds_one, is_gated in _FORMS:
        inputs = (x, gate) if is_gated else (x,)
        try:
            wanted = functional_call(module, {"weight": weight}, inputs)
            torch.testing.assert_close(_norm(ops, eps, weight + adds_one, *inputs), wanted)
        except Exception:  # transformers raises every kind.
            continue
        return partial(_forward, module, ops, eps, adds_one, len(inputs))
    return None


def layer_norm(module: Any, input: Tensor) -> Tensor:
    """Call torch's op directly. On one row, the Python around it takes longer than the op."""
    weight, bias = module._parameters["weight"], module._parameters["bias"]
    return torch.layer_norm(input, module.normalized_shape, weight, bias, module.eps, False)


def _forward(
    module: Any, ops: "NativeOps", eps: float, adds_one: bool, count: int, *inputs: Any, **more: Any
) -> Any:
    weight = module._parameters["weight"]
    if more or len(inputs) != count or not all(_fits(each, weight) for each in inputs):
        return type(module).forward(module, *inputs, **more)
    return _norm(ops, eps, weight + 1 if adds_one else weight, *inputs)


def _fits(x: Any, weight: Tensor) -> bool:
    return type(x) is Tensor and x.dtype is torch.float32 and x.shape[-1:] == weight.shape


def _norm(
    ops: "NativeOps", eps: float, weight: Tensor, x: Tensor, gate: Tensor | None = None
) -> Tensor:
    out = ops.rms_norm(x.contiguous(), weight, eps)
    return out if gate is None else out * F.silu(gate)
