"""`model/sampler` in numpy. The tests check that both give the same tokens and logprobs."""

import logging
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..engine.events import NO_TOKEN_LEFT, Cause, Fault, Token, processor_fault
from ..engine.request import Logprobs, Sampling
from ..engine.runner import DecodeBatch, Pick
from .drawing import Floats, Ids, draw

_log = logging.getLogger(__name__)
_LARGEST = float(np.finfo(np.float32).max)


class Choices(NamedTuple):
    """How each row's token is chosen. A row without a pick needs only the two columns."""

    temperatures: list[float]
    uniforms: list[float]
    picks: Mapping[int, Pick]

    @classmethod
    def of(cls, picks: Sequence[Pick], batch: DecodeBatch) -> "Choices":
        """The batch's rows come first."""
        by_row = {**batch.picks, **dict(enumerate(picks, len(batch.requests)))}
        temperatures = [each.sampling.temperature for each in batch.requests] + [0.0] * len(picks)
        for row, pick in by_row.items():
            temperatures[row] = pick.sampling.temperature
        return cls(temperatures, [*batch.uniforms, *(pick.uniform for pick in picks)], by_row)

    def part(self, start: int, end: int) -> "Choices":
        if end - start >= len(self.uniforms):
            return self
        picks = {row - start: self.picks[row] for row in range(start, end) if row in self.picks}
        return Choices(self.temperatures[start:end], self.uniforms[start:end], picks)


class Chosen(NamedTuple):
    """A token id for each row. Rows with logprobs or a fault have that in its place."""

    token_ids: list[int]
    details: dict[int, Token | Fault]


@np.errstate(all="ignore")
def choose(logits: Floats, choices: Choices) -> Chosen:
    """Choose one token for each row of logits. The logits are overwritten."""
    temperatures, picks = choices.temperatures, choices.picks
    logprobs: dict[int, Floats] = {}
    faults: dict[int, Fault] = {}
    for row, pick in picks.items():
        if pick.logprobs and pick.logprobs.raw:
            logprobs[row] = _log_softmax(_masked(logits[row].copy(), pick.allowed))
        if pick.alters_logits and (fault := alter(logits[row], pick)):
            faults[row] = fault
    chosen = None if all(temperatures) else logits.argmax(axis=1)
    _log_softmax(logits, temperatures)
    for row, pick in picks.items():
        if pick.logprobs and row not in logprobs:
            logprobs[row] = logits[row].copy()
    for row in np.isnan(logits[:, 0]).nonzero()[0].tolist():  # One NaN spreads over its row.
        faults.setdefault(row, Fault(Cause.NO_VALID_TOKEN, NO_TOKEN_LEFT))
    if chosen is None or any(temperatures):
        drawn = _draw(np.exp(logits, out=logits), choices)
        chosen = drawn if chosen is None else np.where(temperatures, drawn, chosen)

    token_ids: list[int] = chosen.tolist()
    for row, pick in picks.items():
        if pick.given is not None:
            token_ids[row] = pick.given
    scored = {
        row: _scored(token_ids[row], logprobs[row], pick.logprobs)
        for row, pick in picks.items()
        if pick.logprobs
    }
    return Chosen(token_ids, {**scored, **faults})


def _scored(token_id: int, logprobs: Floats, wanted: Logprobs) -> Token:
    top, requested = _best(logprobs, wanted.top), list(wanted.token_ids)
    rows = array("i", top), array("f", logprobs[top]), array("f", logprobs[requested])
    rank = int((logprobs >= logprobs[token_id]).sum()) if wanted.ranks else 0
    return Token(token_id, float(logprobs[token_id]), *rows, rank)


def _log_softmax(logits: Floats, temperatures: Sequence[float] = ()) -> Floats:
    """Work in place, since fresh memory for a batch costs more than the arithmetic."""
    logits -= logits.max(axis=-1, keepdims=True)
    if not {0, 1}.issuperset(temperatures):
        logits /= np.array([each or 1 for each in temperatures], np.float32)[:, None]
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits


def _best(values: Floats, count: int) -> list[int]:
    """Return the ids of the largest values, best first. The lower id wins a tie."""
    if not count:
        return []
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    best: list[int] = candidates[np.argsort(-values[candidates], kind="stable")[:count]].tolist()
    return best


def unpack_mask(allowed: bytes, vocab_size: int) -> npt.NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(allowed, np.uint8), count=vocab_size, bitorder="little")


def _masked(logits: Floats, allowed: bytes | None) -> Floats:
    if allowed is not None:
        logits[unpack_mask(allowed, len(logits)) == 0] = -np.inf
    return logits


def alter(logits: Floats, pick: Pick) -> Fault | None:
    for change in (_bias, _penalise) if pick.sampling.bias_first else (_penalise, _bias):
        change(logits, pick)
    logits[list(pick.banned)] = -np.inf
    if pick.process is not None:
        try:
            if (processed := pick.process(logits)) is not None:
                logits[:] = np.reshape(processed, logits.shape)
        except Exception as error:
            _log.exception("a logit processor failed")
            return processor_fault(error)
    _masked(logits, pick.allowed)
    return None


def _bias(logits: Floats, pick: Pick) -> None:
    ids = list(pick.sampling.logit_bias)
    amounts = np.array(list(pick.sampling.logit_bias.values()), np.float32)
    biased = (logits[ids] + amounts).clip(-_LARGEST, _LARGEST)
    logits[ids] = np.where(np.isinf(amounts), amounts, biased)


def _penalise(logits: Floats, pick: Pick) -> None:
    if not (penalised := pick.penalised()):
        return
    sampling, repetition = pick.sampling, np.float32(pick.sampling.repetition_penalty)
    seen, counts = list(penalised), np.array(list(penalised.values()), np.float32)
    amounts = sampling.frequency_penalty * counts + sampling.presence_penalty * np.sign(counts)
    before = logits[seen]
    values = before if sampling.bias_first else before - amounts
    values = np.where(values < 0, values * repetition, values / repetition)
    values = (values - amounts if sampling.bias_first else values).clip(-_LARGEST, _LARGEST)
    logits[seen] = np.where(np.isinf(before), before, values)


def _draw(probabilities: Floats, choices: Choices) -> Ids:
    for row, pick in choices.picks.items():
        if pick.sampling.temperature and pick.sampling.truncates:
            _truncate(probabilities[row], pick.sampling)
    return draw(probabilities, np.array(choices.uniforms))


def _truncate(probabilities: Floats, sampling: Sampling) -> None:
    order = np.argsort(-probabilities, kind="stable")
    best = probabilities[order].astype(np.float64)[: sampling.top_k]
    best = best[best >= sampling.min_p * best[0]]
    if sampling.top_p < 1:
        total = best.sum() if sampling.renormalises else 1
        best = best[best.cumsum() - best <= sampling.top_p * total]
    probabilities[order[max(len(best), 1) :]] = 0
