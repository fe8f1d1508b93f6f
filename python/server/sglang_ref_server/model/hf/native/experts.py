"""The forward pass of transformers' fused experts, on packed weights."""

from typing import Any

import torch
from torch import Tensor, nn


def is_fused(module: nn.Module) -> bool:
    """Whether the module describes its layout, as transformers' own implementations require."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def is_batched(module: nn.Module) -> bool:
    """Whether its own code runs all experts in one product. Picking one out would unpack all."""
    return "bmm" in type(module).forward.__code__.co_names


def forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Sort the rows by their expert, so that each chosen expert's weights are read once."""
    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.flatten().sort()
    rows = hidden_states[order // top_k]
    if experts.has_gate:
        rows = experts._apply_gate(_project(experts, "gate_up_proj", rows, ids))
    else:
        rows = experts.act_fn(_project(experts, "up_proj", rows, ids))
    rows = _project(experts, "down_proj", rows, ids)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return rows.view(tokens, top_k, -1).mul_(top_k_weights[..., None]).sum(1)


def _project(experts: Any, name: str, rows: Tensor, ids: Tensor) -> Tensor:
    weight = getattr(experts, name)
    chosen, counts = (each.tolist() for each in torch.unique_consecutive(ids, return_counts=True))
    parts = zip(chosen, rows.split_with_sizes(counts), strict=True)
    out = torch.cat([weight.project(part, index=expert) for expert, part in parts])
    return out.add_(getattr(experts, f"{name}_bias")[ids]) if experts.has_bias else out
