"""Runs transformers' attention on the kernels when each sample has one new token.

torch would wake its own threads for it in every layer, and they would take the cores from ours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# An attention module runs on the kernels if it has them in this attribute.
KERNELS = "_attention_kernels"
# SDPA's answer depends on these options, or it refuses them.
_FOR_TORCH = ("dropout", "position_bias", "softcap")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, None]:
    mask = args[0] if args else options.get("attention_mask")
    ops = vars(module).get(KERNELS)
    if ops is None or len(args) > 1 or not _fits(query, key, value, mask, options):
        return sdpa_attention_forward(module, query, key, value, *args, **options)
    if (scale := options.get("scaling")) is None:
        scale = query.size(3) ** -0.5
    seen = None if mask is None else mask.contiguous()
    return ops.attend_one(query.contiguous(), key, value, seen, scale), None


def _fits(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> bool:
    if not (query.ndim == key.ndim == value.ndim == 4 and query.size(2) == 1):
        return False
    samples, kv_heads, tokens, _ = key.shape
    return (
        query.size(0) == samples
        and value.shape[:3] == (samples, kv_heads, tokens)
        and query.dtype is key.dtype is value.dtype is torch.float32
        and key.stride(3) == value.stride(3) == 1
        and (mask is None or (mask.dtype is torch.bool and mask.shape == (samples, 1, 1, tokens)))
        and not any(isinstance(each, Tensor) or each for each in map(options.get, _FOR_TORCH))
    )


# Models choose their masks by the implementation's name, so ours must keep that of SDPA.
AttentionInterface.register("sdpa", _attend)
