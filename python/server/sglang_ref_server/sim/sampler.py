"""`model/sampler` in numpy. The tests check that both give the same tokens and logprobs."""

import logging
from array import array
from collections.abc import Sequence

import numpy as np

from ..engine.events import NO_TOKEN_LEFT, Cause, Fault, Token, processor_fault
from ..engine.request import Sampling
from ..engine.runner import Pick
from .language import Floats

_log = logging.getLogger(__name__)
_LARGEST = float(np.finfo(np.float32).max)


@np.errstate(all="ignore")
def sample(logits: Floats, picks: Sequence[Pick]) -> list[Token | Fault]:
    """Choose one token for each row of logits. The logits are overwritten."""
    raw = {
        row: _log_softmax(_masked(logits[row].copy(), pick.allowed))
        for row, pick in enumerate(picks)
        if pick.logprobs and pick.logprobs.raw
    }
    faults = {
        row: _alter(logits[row], pick) for row, pick in enumerate(picks) if pick.alters_logits
    }
    temperatures = np.array([pick.sampling.temperature or 1 for pick in picks], np.float32)
    logprobs = _log_softmax(logits, temperatures[:, None])
    chosen = logits.argmax(axis=1)
    if drawn := [row for row, pick in enumerate(picks) if pick.sampling.temperature]:
        chosen[drawn] = _draw(np.exp(logprobs[drawn]), [picks[row] for row in drawn])

    tokens: list[Token | Fault] = []
    could_choose = np.isfinite(logprobs[np.arange(len(picks)), chosen]).tolist()
    for row, (pick, token_id) in enumerate(zip(picks, chosen.tolist(), strict=True)):
        token_id = token_id if pick.given is None else pick.given
        if (fault := faults.get(row)) or not could_choose[row]:
            tokens.append(fault or Fault(Cause.NO_VALID_TOKEN, NO_TOKEN_LEFT))
        elif pick.logprobs is None:
            tokens.append(Token(token_id))
        else:
            values = raw.get(row, logprobs[row])
            top, requested = _best(values, pick.logprobs.top), list(pick.logprobs.token_ids)
            rows = array("i", top), array("f", values[top]), array("f", values[requested])
            rank = int((values >= values[token_id]).sum()) if pick.logprobs.ranks else 0
            tokens.append(Token(token_id, float(values[token_id]), *rows, rank))
    return tokens


def _log_softmax(logits: Floats, temperatures: Floats | float = 1.0) -> Floats:
    shifted = (logits - logits.max(axis=-1, keepdims=True)) / temperatures
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def _best(values: Floats, count: int) -> list[int]:
    """Return the ids of the largest values, best first. The lower id wins a tie."""
    if not count:
        return []
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    best: list[int] = candidates[np.argsort(-values[candidates], kind="stable")[:count]].tolist()
    return best


def _masked(logits: Floats, allowed: bytes | None) -> Floats:
    if allowed is not None:
        bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf
    return logits


def _alter(logits: Floats, pick: Pick) -> Fault | None:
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


def _draw(probabilities: Floats, picks: Sequence[Pick]) -> list[int]:
    for row, pick in enumerate(picks):
        if pick.sampling.truncates:
            _truncate(probabilities[row], pick.sampling)
    cumulative = probabilities.cumsum(axis=1, dtype=np.float64)
    targets = np.array([pick.uniform for pick in picks])[:, None] * cumulative[:, -1:]
    chosen: list[int] = (cumulative > targets).argmax(axis=1).tolist()
    return chosen


def _truncate(probabilities: Floats, sampling: Sampling) -> None:
    order = np.argsort(-probabilities, kind="stable")
    best = probabilities[order].astype(np.float64)[: sampling.top_k]
    best = best[best >= sampling.min_p * best[0]]
    if sampling.top_p < 1:
        total = best.sum() if sampling.renormalises else 1
        best = best[best.cumsum() - best <= sampling.top_p * total]
    probabilities[order[max(len(best), 1) :]] = 0
