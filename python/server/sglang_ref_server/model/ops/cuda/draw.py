"""Draws a token for each row after top_k, top_p and min_p, in one launch and without sorting.

A program takes one row. It bisects for the cut, which is the least probability that stays, and then
adds up the kept tokens in id order. Probabilities sort like their bits, so it compares those.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....engine.request import Sampling
from ...transfer import upload
from ..torch_sampling import cut_limits

_BLOCK = 4096
_WARPS = 16


def draw(logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]) -> Tensor:
    rows, vocab = logprobs.shape
    probabilities = logprobs.exp().contiguous()  # Triton's own exp is an approximation.
    settings = [(*cut_limits(s, vocab), u) for s, u in zip(sampling, uniforms, strict=True)]
    out = logprobs.new_empty(rows, dtype=torch.int64)
    _draw[(rows,)](
        probabilities.view(torch.int32),
        probabilities.amax(dim=1).view(torch.int32),
        upload(settings, torch.float64, logprobs.device),
        out,
        VOCAB=vocab,
        BLOCK=min(triton.next_power_of_2(vocab), _BLOCK),
        num_warps=_WARPS,
    )
    return out


@triton.jit
def _draw(
    probabilities: tl.tensor,
    peaks: tl.tensor,
    settings: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, peak = probabilities + index * VOCAB, tl.load(peaks + index)
    own = settings + 4 * index
    top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    floor = min_p * _value(peak)

    # A row with neither top_k nor top_p has its cut at zero, and needs no search.
    highest = tl.where((top_k < VOCAB) | (top_p < 1), peak, 0)
    cut, count, mass = _find_cut(row, highest, top_k, top_p, VOCAB, BLOCK)
    last_tie = tl.zeros([], tl.int32)
    if cut > 0:  # Among the tokens tied at the cut, the lowest ids stay.
        room = tl.minimum(top_k - count - 1, (top_p - mass) / _value(cut))
        last_tie = _walk(row, room, cut, last_tie, floor, True, VOCAB, BLOCK)[0]

    beyond = tl.full([], float("inf"), tl.float64)
    total = _walk(row, beyond, cut, last_tie, floor, False, VOCAB, BLOCK)[1]
    token = _walk(row, tl.load(own + 3) * total, cut, last_tie, floor, False, VOCAB, BLOCK)[0]
    tl.store(out + index, token.to(tl.int64))


@triton.jit
def _find_cut(
    row: tl.tensor,
    high: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the cut, and the count and the mass of the tokens above it.

    Each bound moves on to the nearest value that the row has, so a cut that lies among a few likely
    tokens is found in a few passes. No row takes more than 31.
    """
    low = tl.zeros([], tl.int32)
    count, mass = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
    while low < high:
        middle = low + (high - low) // 2
        counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
        next_down = tl.zeros([BLOCK], tl.int32)
        next_up = next_down + high
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            bits = tl.load(row + ids, mask=ids < VOCAB, other=0)
            above = bits > middle
            counts += above.to(tl.int32)
            masses += tl.where(above, bits.to(tl.float32, bitcast=True), 0.0)
            next_down = tl.where(above, next_down, tl.maximum(next_down, bits))
            next_up = tl.where(above, tl.minimum(next_up, bits), next_up)
        count_above = tl.sum(counts, axis=0).to(tl.float64)
        mass_above = tl.sum(masses.to(tl.float64), axis=0)
        if (count_above < top_k) & (mass_above <= top_p):
            high, count, mass = tl.max(next_down, axis=0), count_above, mass_above
        else:
            low = tl.min(next_up, axis=0)
    return high, count, mass


@triton.jit
def _walk(
    row: tl.tensor,
    target: tl.tensor,
    cut: tl.tensor,
    last_tie: tl.tensor,
    floor: tl.tensor,
    COUNTS_TIES: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add up the kept probabilities in id order, or count the ties, until that exceeds `target`.

    Returns the token at which it does, or else the row's last, and the sum of the blocks read.
    """
    token = tl.full([], VOCAB - 1, tl.int32)
    start, passed = tl.zeros([], tl.int32), tl.zeros([], tl.float64)
    while (start < VOCAB) & (passed <= target):
        ids = start + tl.arange(0, BLOCK)
        bits = tl.load(row + ids, mask=ids < VOCAB, other=0)
        if COUNTS_TIES:
            weights = (bits == cut).to(tl.float64)
        else:
            stays = (bits > cut) | ((bits == cut) & (ids <= last_tie))
            weights = tl.where(stays & (_value(bits) >= floor), _value(bits), 0.0)
        reached = passed + tl.sum(weights, axis=0)
        if reached > target:
            # The scan adds in another order than the sum, so it may fall short by a rounding.
            last = tl.max(tl.where(weights > 0, ids, 0), axis=0)
            is_past = (weights > 0) & (passed + tl.cumsum(weights, axis=0) > target)
            token = tl.min(tl.where(is_past, ids, last), axis=0)
        start, passed = start + BLOCK, reached
    return token, passed


@triton.jit
def _value(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True).to(tl.float64)
