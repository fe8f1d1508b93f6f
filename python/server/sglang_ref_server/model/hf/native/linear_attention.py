"""Replaces the torch functions that transformers falls back on for gated linear attention."""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from ...ops.native import NativeOps

_RULES = ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule")
_CONVOLUTION = "causal_conv1d_forward"


def forward_on_kernels(module: nn.Module, ops: "NativeOps") -> Any:
    """Return the module's own forward on our kernels, or None if it uses no delta rule.

    The function is a copy with other globals, so other models in the process are left as they are.
    """
    forward = inspect.unwrap(type(module).forward)
    if not (isinstance(forward, FunctionType) and set(_RULES) & set(forward.__code__.co_names)):
        return None
    names = forward.__globals__ | dict.fromkeys(_RULES, partial(_delta_rule, ops))
    if _CONVOLUTION in names:
        names[_CONVOLUTION] = partial(_convolve, ops, names[_CONVOLUTION])
    twin = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(twin, module)


def _convolve(
    ops: "NativeOps",
    original: Any,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    *others: Any,
    **options: Any,
) -> Any:
    """torch's convolution takes longer to set up for one token than a layer's products take."""
    is_plain = not others and options.get("activation") == "silu"
    if is_plain and cache is not None and hidden_states.size(2) == 1:
        part = options.get("state_idx", 0)
        state = cache.get_conv_state(layer_idx, state_idx=part)
        if state is not None and state.is_contiguous() and not cache.is_recording_past(layer_idx):
            cache.increase_count(layer_idx, part)
            return ops.convolve(state, hidden_states.contiguous(), conv1d.weight, conv1d.bias)
    return original(conv1d, hidden_states, cache, layer_idx, *others, **options)


def _delta_rule(
    ops: "NativeOps",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """The cache would copy the new state over the old, so the old one is changed in place."""
    if initial_state is None:
        initial_state = value.new_zeros(len(value), value.shape[2], key.shape[3], value.shape[3])
    state = initial_state.contiguous()
    inputs = (each.contiguous() for each in (query, key, value, g.exp(), beta))
    return ops.delta_rule(state, *inputs), state if output_final_state else None
