"""`sampler` for logits that list a few tokens, and give one value to all others: the tail.

The tail is a single column that stands for many tokens, so nothing here visits the vocabulary,
unless a request brings a mask or a logit processor, which are as large. The distribution is that
of the logits written out in full. A draw goes through the listed tokens first, not in id order.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..engine.events import NO_TOKEN_LEFT, Cause, Fault, Token
from ..engine.request import Logprobs, Sampling
from ..engine.runner import Pick
from .drawing import Floats, Ids
from .sampler import Choices, Chosen, alter, unpack_mask

Doubles = npt.NDArray[np.float64]
Bits = npt.NDArray[np.uint8]


class SparseLogits(NamedTuple):
    ids: Ids  # A row lists a token at most once.
    values: Floats
    tail: float
    vocab_size: int

    def rows(self, rows: Sequence[int]) -> "SparseLogits":
        return self._replace(ids=self.ids[rows], values=self.values[rows])


@np.errstate(all="ignore")
def choose(logits: SparseLogits, choices: Choices) -> Chosen:
    """Choose one token for each row. Rows that a request alters are worked on one by one."""
    chosen, picks = Chosen([0] * len(choices.uniforms), {}), choices.picks
    altered = {row: pick for row, pick in picks.items() if pick.alters_logits}
    if plain := [row for row in range(len(choices.uniforms)) if row not in altered]:
        _choose_rows(logits.rows(plain), None, plain, choices, chosen)
    for row, pick in altered.items():
        own = logits.rows([row])
        mask = None if pick.allowed is None else unpack_mask(pick.allowed, logits.vocab_size)
        changed, fault = _altered(own, pick)
        raw = _Distribution(own, mask, [1]) if pick.logprobs and pick.logprobs.raw else None
        _choose_rows(changed, mask, [row], choices, chosen, raw)
        if fault:
            chosen.details[row] = fault
    return chosen


def _choose_rows(
    logits: SparseLogits,
    mask: Bits | None,
    rows: list[int],
    choices: Choices,
    chosen: Chosen,
    raw: "_Distribution | None" = None,
) -> None:
    temperatures = [choices.temperatures[row] for row in rows]
    picks = [choices.picks.get(row) for row in rows]
    found = _Distribution(logits, mask, temperatures)
    token_ids = found.draw(temperatures, [choices.uniforms[row] for row in rows], picks)
    for at, (row, pick, token_id) in enumerate(zip(rows, picks, token_ids, strict=True)):
        chosen.token_ids[row] = token_id if pick is None or pick.given is None else pick.given
        if found.is_broken[at]:
            chosen.details[row] = Fault(Cause.NO_VALID_TOKEN, NO_TOKEN_LEFT)
        elif pick and (wanted := pick.logprobs):
            if wanted.raw and raw is None:
                raw = _Distribution(logits, mask, [1] * len(rows))
            source = raw if raw and wanted.raw else found
            chosen.details[row] = source.scored(at, chosen.token_ids[row], wanted)


def _altered(logits: SparseLogits, pick: Pick) -> tuple[SparseLogits, Fault | None]:
    """List the tokens that a pick changes too, and change them. The mask is left for later."""
    ids, size = logits.ids[0], logits.vocab_size
    pick = replace(pick, allowed=None)
    if pick.process is not None:
        values = np.full(size, logits.tail, np.float32)
        values[ids] = logits.values[0]
        fault, ids = alter(values, pick), np.arange(size)
        return logits._replace(ids=ids[None], values=values[None]), fault
    if not pick.alters_logits:
        return logits, None
    bias, counts = pick.sampling.logit_bias, pick.penalised()
    listed = dict.fromkeys([*ids.tolist(), *bias, *counts, *pick.banned])
    columns = {token: column for column, token in enumerate(listed)}
    values = np.full(len(columns), logits.tail, np.float32)
    values[: len(ids)] = logits.values[0]
    by_column = replace(
        pick,
        sampling=replace(pick.sampling, logit_bias={columns[id_]: bias[id_] for id_ in bias}),
        counts={columns[token]: count for token, count in counts.items()},
        prompt_counts=None,
        banned=[columns[token] for token in pick.banned],
    )
    fault = alter(values, by_column)
    return logits._replace(ids=np.array([list(listed)], np.intp), values=values[None]), fault


class _Distribution:
    """The logprobs of some rows, with the tail's in the last column. A mask goes with one row."""

    def __init__(
        self, logits: SparseLogits, mask: Bits | None, temperatures: Sequence[float]
    ) -> None:
        self._ids, self._mask = logits.ids, mask
        count, width = logits.ids.shape
        values = np.empty((count, width + 1))
        values[:, :-1], tail_size = logits.values, logits.vocab_size - width
        if mask is not None:
            is_allowed = mask[logits.ids] != 0
            values[:, :-1][~is_allowed] = -np.inf
            tail_size = int(np.count_nonzero(mask) - np.count_nonzero(is_allowed))
        values[:, -1] = logits.tail if tail_size else -np.inf
        self._sizes = np.ones(width + 1)  # A column stands for this many tokens.
        self._sizes[-1] = tail_size
        self._vocab_size = logits.vocab_size
        values -= values.max(axis=1, keepdims=True)
        values /= np.array([each or 1 for each in temperatures])[:, None]
        values -= np.log((np.exp(values) * self._sizes).sum(axis=1, keepdims=True))
        self._logprobs = values
        self.is_broken: list[bool] = np.isnan(values[:, 0]).tolist()  # A NaN spreads over its row.

    def draw(
        self, temperatures: list[float], uniforms: list[float], picks: Sequence[Pick | None]
    ) -> list[int]:
        shares, rows = np.exp(self._logprobs), np.arange(len(picks))
        masses = shares * self._sizes
        narrowed = {
            row: pick.sampling
            for row, pick in enumerate(picks)
            if pick and pick.sampling.temperature and pick.sampling.truncates
        }
        if cut := list(narrowed):
            masses[cut] = shares[cut] * _kept(shares[cut], self._sizes, list(narrowed.values()))
        ends = masses.cumsum(axis=1)
        targets = ends[:, -1] * uniforms
        drawn = (ends > targets[:, None]).argmax(axis=1)
        columns = np.where(temperatures, drawn, self._logprobs.argmax(axis=1))
        width = self._ids.shape[1]
        token_ids: list[int] = self._ids[rows, columns % width].tolist()
        for row in np.flatnonzero(columns == width).tolist():
            place = (targets[row] - ends[row, -2]) / shares[row, -1] if temperatures[row] else 0
            token_ids[row] = self._tail_id(row, int(min(place, self._sizes[-1] - 1)))
        return token_ids

    def scored(self, row: int, token_id: int, wanted: Logprobs) -> Token:
        logprobs = self._logprobs[row]
        listed = dict(zip(self._ids[row].tolist(), logprobs.tolist(), strict=False))

        def of(token: int) -> float:
            is_allowed = self._mask is None or self._mask[token]
            return float(listed.get(token, logprobs[-1] if is_allowed else -np.inf))

        top, own = self._best(row, wanted.top), of(token_id)
        rank = 0
        if wanted.ranks:
            rank = self._vocab_size if own == -np.inf else int(self._sizes[logprobs >= own].sum())
        tops, requested = array("f", map(of, top)), array("f", map(of, wanted.token_ids))
        return Token(token_id, float(np.float32(own)), array("i", top), tops, requested, rank)

    def _best(self, row: int, count: int) -> list[int]:
        """Return the ids of the likeliest tokens, best first. The lower id wins a tie."""
        if not count:
            return []
        ids, logprobs = self._ids[row], self._logprobs[row]
        values = logprobs[:-1]
        if np.count_nonzero(values > logprobs[-1]) < count:
            # The first ids of the tail, and then of the tokens that the mask forbids, fill it up.
            mask, reach = self._mask, count + len(ids)
            extra = np.arange(min(reach, self._vocab_size))
            if mask is not None:
                extra = np.union1d(extra, np.flatnonzero(mask)[:reach])
            extra = np.setdiff1d(extra, ids)
            is_allowed = np.ones(len(extra)) if mask is None else mask[extra]
            ids = np.concatenate([ids, extra])
            values = np.concatenate([values, np.where(is_allowed, logprobs[-1], -np.inf)])
        best: list[int] = ids[np.lexsort((ids, -values))[:count]].tolist()
        return best

    def _tail_id(self, row: int, place: int) -> int:
        """Return the token at this place in the tail, which is in id order."""
        if self._mask is not None:
            rest = self._mask.copy()
            rest[self._ids[row]] = 0
            return int(np.flatnonzero(rest)[place])
        listed = np.sort(self._ids[row])
        return place + int(np.searchsorted(listed - np.arange(len(listed)), place, "right"))


def _kept(shares: Doubles, sizes: Doubles, samplings: Sequence[Sampling]) -> Doubles:
    """Count how many of each column's tokens top_k, min_p and top_p leave."""
    settings = [(s.top_k or np.inf, s.min_p, s.top_p, s.renormalises) for s in samplings]
    top_k, min_p, top_p, renormalises = np.array(settings).T[:, :, None]
    order = np.argsort(-shares, axis=1, kind="stable")
    best, kept = np.take_along_axis(shares, order, axis=1), sizes[order]
    kept = (top_k - (kept.cumsum(axis=1) - kept)).clip(0, kept) * (best >= min_p * best[:, :1])
    ends = (masses := kept * best).cumsum(axis=1)
    room = top_p * np.where(renormalises, ends[:, -1:], 1) - (ends - masses)
    fitting = np.where((top_p < 1) & (best > 0), np.floor(room / best) + 1, np.inf)
    kept = fitting.clip(0, kept)
    kept[:, 0] = kept[:, 0].clip(min=1)
    counts = np.empty_like(kept)
    np.put_along_axis(counts, order, kept, axis=1)
    return counts
