"""The sampling ops in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...engine.request import Sampling
from ..transfer import upload

# Sorting a whole vocabulary costs more than a forward pass on the CPU, so the search for the
# cut starts with the likeliest few tokens and widens only if the cut lies beyond them.
_FIRST_CANDIDATES = 128
_WIDENING = 16


def log_softmax(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    if any(temperature != 1 for temperature in temperatures):
        # Shifted first, so that a small temperature cannot overflow.
        logits = logits - logits.amax(dim=1, keepdim=True)
        logits /= upload(temperatures, logits.dtype, logits.device)[:, None]
    return logits.log_softmax(dim=1)


def draw(logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]) -> Tensor:
    probabilities = logprobs.exp()
    if rows := [row for row, options in enumerate(sampling) if options.truncates]:
        if len(rows) == len(sampling):
            probabilities = _truncate(probabilities, sampling)
        else:
            index = upload(rows, torch.int64, logprobs.device)
            probabilities[index] = _truncate(probabilities[index], [sampling[row] for row in rows])
    cumulative = probabilities.cumsum(dim=1, dtype=torch.float64)
    targets = upload(uniforms, torch.float64, logprobs.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(
        max=logprobs.shape[1] - 1
    )


def top(values: Tensor, count: int) -> Tensor:
    if count == 1:
        return values.argmax(dim=1, keepdim=True)
    # topk orders ties as it likes, so the column goes into the low bits of an ordered integer.
    bits = (values + 0.0).view(torch.int32)  # Adding zero turns -0.0 into 0.0.
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32
    keys -= torch.arange(values.shape[1], device=values.device)
    return keys.topk(count, dim=1).indices


def cut_limits(options: Sampling, vocab: int) -> tuple[float, float, float]:
    """Return top_k, top_p and min_p, with numbers that drop nothing for those that are not set."""
    # A top_p of 1 keeps everything, even where rounding takes the sum past 1.
    return options.top_k or vocab, options.top_p if options.top_p < 1 else 2.0, options.min_p


def _truncate(probabilities: Tensor, sampling: Sequence[Sampling]) -> Tensor:
    """Zero what top_k, top_p and min_p drop, each measured on the whole distribution."""
    vocab = probabilities.shape[1]
    limits = [cut_limits(options, vocab) for options in sampling]
    top_k, top_p, min_p = upload(limits, torch.float64, probabilities.device).T[:, :, None]
    # Asking whether to widen would stall a GPU. The Triton ops draw without sorting.
    candidates = min(_FIRST_CANDIDATES, vocab) if probabilities.is_cpu else vocab
    while True:
        best = probabilities.topk(candidates, dim=1).values
        mass_before = best.cumsum(dim=1, dtype=torch.float64) - best
        ranks = torch.arange(candidates, device=best.device)
        kept = (ranks < top_k) & (mass_before <= top_p) & (best >= min_p * best[:, :1])
        if candidates == vocab or not kept[:, -1].any():
            break
        candidates = min(candidates * _WIDENING, vocab)
    count = kept.sum(dim=1, keepdim=True).clamp_(min=1)
    least = best.gather(1, count - 1)
    # Among tokens tied at the cut, the lowest ids stay.
    tied = probabilities == least
    places = count - (best > least).sum(dim=1, keepdim=True)
    stays = (probabilities > least) | (tied & (tied.cumsum(dim=1) <= places))
    return torch.where(stays, probabilities, 0.0)
