"""A mixture of experts in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .interface import Expert


@dataclass(frozen=True, slots=True)
class TorchExperts:
    """It waits for the device to learn each expert's rows, so no CUDA graph can include it."""

    experts: Sequence[Expert]
    gate: Callable[[Tensor], Tensor]

    def __call__(
        self, x: Tensor, logits: Tensor, top_k: int, renormalises: bool, add_to: Tensor
    ) -> Tensor:
        logits = logits.float()
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        if renormalises:
            shares = logits.gather(1, chosen).softmax(dim=1)
        else:
            shares = logits.softmax(dim=1).gather(1, chosen)
        ids, order = chosen.flatten().sort(stable=True)
        rows, shares = order // top_k, shares.flatten()[order, None]
        sums, start = torch.zeros_like(x, dtype=torch.float32), 0
        for expert, count in zip(self.experts, ids.cpu().bincount().tolist(), strict=False):
            if count:
                part = slice(start, start := start + count)
                out = expert.down(self.gate(expert.gate_up(x[rows[part]])))
                sums.index_add_(0, rows[part], out * shares[part])
        add_to.add_(sums)
        return chosen
