"""From logits to tokens and logprobs, in SGLang's order.

Penalties, bans and bias come first, then the temperature. Logprobs are read at that point;
top_k, top_p and min_p affect only the draw.
"""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.events import Token
from ..engine.runner import Pick
from .ops import Ops


def sample(ops: Ops, logits: Tensor, picks: Sequence[Pick]) -> list[Token | None]:
    """One token per row of the float32 `logits`, which it overwrites."""
    for row, pick in enumerate(picks):
        if pick.counts or pick.banned or pick.sampling.logit_bias:
            _adjust(logits[row], pick)
    scores = logits
    if any(pick.logprobs or pick.sampling.temperature for pick in picks):
        scores = ops.log_softmax(logits, [pick.sampling.temperature or 1.0 for pick in picks])
    chosen = _choose(ops, logits, scores, picks)

    top = max(pick.logprobs.top if pick.logprobs else 0 for pick in picks)
    requested = [pick.logprobs.token_ids if pick.logprobs else () for pick in picks]
    columns = [chosen[:, None]]
    if top:
        columns.append(ops.top(scores, top))
    if width := max(map(len, requested)):
        columns.append(chosen.new_tensor([ids + (0,) * (width - len(ids)) for ids in requested]))
    ids = torch.cat(columns, dim=1)
    # Joined, so that a device is waited for once. float64 holds both exactly.
    all_ids, all_values = torch.stack([ids.double(), scores.gather(1, ids).double()]).cpu()
    rows = zip(picks, all_ids.long().tolist(), all_values.tolist(), strict=True)
    return [_token(pick, row_ids, values, top) for pick, row_ids, values in rows]


def _adjust(logits: Tensor, pick: Pick) -> None:
    sampling = pick.sampling
    largest = torch.finfo(logits.dtype).max

    def ids(token_ids: Sequence[int]) -> Tensor:
        return torch.tensor(token_ids, device=logits.device)

    # Clamped because an extreme penalty or bias must not turn the softmax into NaN.
    if pick.counts:
        seen, counts = ids(list(pick.counts)), logits.new_tensor(list(pick.counts.values()))
        values = logits[seen] - (sampling.frequency_penalty * counts + sampling.presence_penalty)
        repetition = sampling.repetition_penalty
        values = torch.where(values < 0, values * repetition, values / repetition)
        logits[seen] = values.clamp_(-largest, largest)
    if bias := sampling.logit_bias:
        biased = ids(list(bias))
        amounts = logits.new_tensor(list(bias.values()))
        values = (logits[biased] + amounts).clamp_(-largest, largest)
        logits[biased] = torch.where(amounts.isinf(), amounts, values)
    if pick.banned:
        logits.index_fill_(0, ids(list(pick.banned)), -math.inf)


def _choose(ops: Ops, logits: Tensor, logprobs: Tensor, picks: Sequence[Pick]) -> Tensor:
    def rows_of(matrix: Tensor, rows: list[int]) -> Tensor:
        return matrix if len(rows) == len(picks) else matrix[rows]

    chosen = torch.tensor([pick.given or 0 for pick in picks], device=logits.device)
    free = [row for row, pick in enumerate(picks) if pick.given is None]
    if greedy := [row for row in free if not picks[row].sampling.temperature]:
        chosen[greedy] = ops.top(rows_of(logits, greedy), 1)[:, 0]
    if drawn := [row for row in free if picks[row].sampling.temperature]:
        sampling = [picks[row].sampling for row in drawn]
        uniforms = [picks[row].uniform for row in drawn]
        chosen[drawn] = ops.draw(rows_of(logprobs, drawn), sampling, uniforms)
    return chosen


def _token(pick: Pick, ids: list[int], values: list[float], top_columns: int) -> Token | None:
    if not values[0] < math.inf:  # Phrased so that NaN fails too.
        return None
    if pick.logprobs is None:
        return Token(ids[0])
    top = slice(1, 1 + pick.logprobs.top)
    requested = slice(1 + top_columns, 1 + top_columns + len(pick.logprobs.token_ids))
    # Kept until the sample ends, so as arrays: Python's own numbers take ten times the memory.
    rows = array("i", ids[top]), array("f", values[top]), array("f", values[requested])
    return Token(ids[0], values[0], *rows)
