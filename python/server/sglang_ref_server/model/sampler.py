"""Turns logits into tokens and logprobs.

Penalties, bias, bans, a processor and the constraint come first, then the temperature. Logprobs
are read at that point, unless raw ones are wanted; top_k, top_p and min_p affect only the draw.
"""

import logging
import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.events import NO_TOKEN_LEFT, Cause, Fault, Token, processor_fault
from ..engine.request import Logprobs
from ..engine.runner import Pick
from .ops import Ops
from .transfer import download, send, upload

_log = logging.getLogger(__name__)
_Rows = tuple[Tensor, Tensor]  # The pair is the indices of some rows, and those rows' values.


def sample(
    ops: Ops,
    passes: Iterable[tuple[Tensor, Sequence[Pick]]],
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Token | Fault]:
    """Choose one token for each row of each pass's float32 logits, which are overwritten.

    The device is waited for once, after every pass is queued and `meanwhile` has run.
    """
    tables, layouts = [], []
    for logits, picks in passes:
        wanted = [pick.logprobs for pick in picks if pick.logprobs]
        top = max((each.top for each in wanted), default=0)
        raw = _raw_logprobs(ops, logits, picks) if wanted else None
        faults = {row: _alter(logits[row], p) for row, p in enumerate(picks) if p.alters_logits}
        tables.append(_tabulate(ops, logits, picks, wanted, top, raw))
        layouts.append((picks, faults, top))
        del logits, raw  # This frees their memory before the next pass needs its own.
    meanwhile()
    tokens: list[Token | Fault] = []
    for layout, table in zip(layouts, download(tables), strict=True):
        tokens += _read(table.numpy(), *layout)
    return tokens


def _read(
    table: NDArray[np.float64], picks: Sequence[Pick], faults: Mapping[int, Fault | None], top: int
) -> Sequence[Token | Fault]:
    ids, values = table[0].astype(np.int64), table[1]
    is_plain = not any(faults.values()) and not any(pick.logprobs for pick in picks)
    if is_plain and np.isfinite(values).all():
        return list(map(Token, ids[:, 0].tolist()))
    rows = enumerate(zip(picks, ids.tolist(), values.tolist(), strict=True))
    return [faults.get(row) or _token(*each, top) for row, each in rows]


def _raw_logprobs(ops: Ops, logits: Tensor, picks: Sequence[Pick]) -> _Rows | None:
    rows = [row for row, pick in enumerate(picks) if pick.logprobs and pick.logprobs.raw]
    if not rows:
        return None
    index = upload(rows, torch.int64, logits.device)
    raw = logits[index]
    for place, row in enumerate(rows):
        _mask(raw[place], picks[row].allowed)
    return index, ops.log_softmax(raw, [1.0] * len(rows))


def _tabulate(
    ops: Ops,
    logits: Tensor,
    picks: Sequence[Pick],
    wanted: Sequence[Logprobs],
    top: int,
    raw: _Rows | None,
) -> Tensor:
    """Gather all that the picks report into one tensor, [ids then values, picks, columns].

    The columns are the chosen token, the `top` best tokens, and then the requested ones. If any
    pick wants its rank, a last column has that in place of an id.
    """
    scores = logits
    if wanted or any(pick.sampling.temperature for pick in picks):
        scores = ops.log_softmax(logits, [pick.sampling.temperature or 1.0 for pick in picks])
    chosen = _choose(ops, logits, scores, picks)
    if raw is not None:
        rows, values = raw
        # A row that allowed no token keeps the scores that say so.
        could_choose = scores[rows, chosen[rows]].isfinite()[:, None]
        scores[rows] = torch.where(could_choose, values, scores[rows])

    columns = [chosen[:, None]]
    if top:
        columns.append(ops.top(scores, top))
    if width := max((len(each.token_ids) for each in wanted), default=0):
        requested = [pick.logprobs.token_ids if pick.logprobs else () for pick in picks]
        padded = [ids + (0,) * (width - len(ids)) for ids in requested]
        columns.append(upload(padded, torch.int64, logits.device))
    ids = torch.cat(columns, dim=1)
    values = scores.gather(1, ids)
    if any(each.ranks for each in wanted):
        own = values[:, :1]
        ranks = (scores >= own).sum(1, keepdim=True)
        ids, values = torch.cat([ids, ranks], dim=1), torch.cat([values, own], dim=1)
    return torch.stack([ids.double(), values.double()])  # float64 is exact for both.


def _alter(logits: Tensor, pick: Pick) -> Fault | None:
    _adjust(logits, pick)
    if pick.process is not None:
        try:
            if (processed := pick.process(logits)) is not None:
                logits.copy_(processed.view_as(logits))
        except Exception as error:
            _log.exception("a logit processor failed")
            return processor_fault(error)
    _mask(logits, pick.allowed)
    return None


def _mask(logits: Tensor, allowed: bytes | None) -> None:
    if allowed is not None:
        bits = np.frombuffer(allowed, np.uint8)
        barred = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        logits.masked_fill_(send(torch.from_numpy(barred), logits.device), -math.inf)


def _adjust(logits: Tensor, pick: Pick) -> None:
    for change in (_bias, _penalise) if pick.sampling.bias_first else (_penalise, _bias):
        change(logits, pick)
    if pick.banned:
        logits.index_fill_(0, upload(list(pick.banned), torch.int64, logits.device), -math.inf)


def _penalise(logits: Tensor, pick: Pick) -> None:
    if not (penalised := pick.penalised()):
        return
    sampling, repetition = pick.sampling, pick.sampling.repetition_penalty
    seen = upload(list(penalised), torch.int64, logits.device)
    counts = upload(list(penalised.values()), logits.dtype, logits.device)
    amounts = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    before = logits[seen]
    values = before if sampling.bias_first else before - amounts
    values = torch.where(values < 0, values * repetition, values / repetition)
    values = _clamped(values - amounts if sampling.bias_first else values)
    logits[seen] = torch.where(before.isinf(), before, values)


def _bias(logits: Tensor, pick: Pick) -> None:
    if bias := pick.sampling.logit_bias:
        biased = upload(list(bias), torch.int64, logits.device)
        amounts = upload(list(bias.values()), logits.dtype, logits.device)
        logits[biased] = torch.where(amounts.isinf(), amounts, _clamped(logits[biased] + amounts))


def _clamped(values: Tensor) -> Tensor:
    """An extreme penalty or bias must not turn the softmax into NaN."""
    largest = torch.finfo(values.dtype).max
    return values.clamp_(-largest, largest)


def _draw(ops: Ops, logprobs: Tensor, picks: Sequence[Pick]) -> Tensor:
    sampling = [pick.sampling for pick in picks]
    rows = [
        row
        for row, each in enumerate(sampling)
        if each.renormalises and each.top_p < 1 and (each.top_k or each.min_p)
    ]
    if rows:
        logprobs = logprobs.clone()
    for row in rows:
        values, top_k, min_p = logprobs[row], sampling[row].top_k, sampling[row].min_p
        floor = values.max() + (math.log(min_p) if min_p else -math.inf)
        floor = floor.maximum(values.topk(top_k).values[-1]) if top_k else floor
        values.sub_(values.masked_fill_(values < floor, -math.inf).logsumexp(0))
    return ops.draw(logprobs, sampling, [pick.uniform for pick in picks])


def _choose(ops: Ops, logits: Tensor, logprobs: Tensor, picks: Sequence[Pick]) -> Tensor:
    free = [row for row, pick in enumerate(picks) if pick.given is None]
    greedy = [row for row in free if not picks[row].sampling.temperature]
    if len(greedy) == len(picks):
        return ops.top(logits, 1)[:, 0]
    drawn = [row for row in free if picks[row].sampling.temperature]
    if len(drawn) == len(picks):
        return _draw(ops, logprobs, picks)

    chosen = upload([pick.given or 0 for pick in picks], torch.int64, logits.device)
    if greedy:
        rows = upload(greedy, torch.int64, logits.device)
        chosen[rows] = ops.top(logits[rows], 1)[:, 0]
    if drawn:
        rows = upload(drawn, torch.int64, logits.device)
        chosen[rows] = _draw(ops, logprobs[rows], [picks[row] for row in drawn])
    return chosen


def _token(pick: Pick, ids: list[int], values: list[float], top_columns: int) -> Token | Fault:
    if not math.isfinite(values[0]):
        if pick.allowed or pick.process:
            return Fault(Cause.NO_VALID_TOKEN, NO_TOKEN_LEFT)
        if pick.given is None or values[0] != -math.inf:
            return Fault(Cause.INTERNAL, "the model's logits were not finite")
    if pick.logprobs is None:
        return Token(ids[0])
    top = slice(1, 1 + pick.logprobs.top)
    requested = slice(1 + top_columns, 1 + top_columns + len(pick.logprobs.token_ids))
    # These may be kept until the sample ends, and lists would take ten times the memory of arrays.
    rows = array("i", ids[top]), array("f", values[top]), array("f", values[requested])
    return Token(ids[0], values[0], *rows, ids[-1] if pick.logprobs.ranks else 0)
