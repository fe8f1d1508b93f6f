"""Fits a profile's terms to observations: none negative, and little moved by outliers.

Errors are relative, since the times span three orders of magnitude. An error above `_NOISE` counts
in proportion and not by its square (Huber's loss), so the fit follows the median of its repeats.
"""

import itertools
import operator
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sglang_scheduler import SchedulerError
from sglang_scheduler._timing_profile import MOST, Profile, Work
from sglang_scheduler.cli.calibrate.observations import Observation

_Vector = Sequence[float]

# Of two terms that explain the observations equally well, the earlier one is used.
_TERMS = (
    "base_ms",
    "prefill_base_ms",
    "prompt_token_ms",
    "sequence_ms",
    "attended_token_ms",
    "prompt_pair_ms",
    "min_ms",
)
_NOISE = 0.03
_REWEIGHTINGS = 10
# `min_ms` is tried as the time of all steps with up to this many tokens.
_FLAT_TOKENS = (1, 2, 4, 8, 16, 32, 64)
_FLAT_GAIN = 0.9  # It must cut the loss to this share, or it only fits noise.


def fit(observations: Sequence[Observation], settings: Profile) -> Profile:
    """Return `settings` with the terms and the jitter."""
    jitters = [(each.jitter, each.ms) for each in observations if each.jitter is not None]
    if not jitters:
        raise SchedulerError(
            "the worker sends its tokens in too few messages to time its steps; "
            "its stream interval must be 1"
        )
    linear, *flat = (_fit_terms(observations, settings, tokens) for tokens in (0, *_FLAT_TOKENS))
    best = min(flat, key=lambda profile: _loss(profile, observations))
    if _loss(best, observations) >= _FLAT_GAIN * _loss(linear, observations):
        best = linear
    jitter = statistics.median(seen / best.share_of_jitter(ms) for seen, ms in jitters)
    return replace(best, jitter=round(min(jitter, MOST["jitter"]), 3))


def fitted_ms(profile: Profile, observation: Observation) -> float:
    return sum(map(profile.step_ms, observation.steps))


def relative_error(profile: Profile, observation: Observation) -> float:
    return abs(fitted_ms(profile, observation) / observation.ms - 1)


def _loss(profile: Profile, observations: Sequence[Observation]) -> float:
    errors = (relative_error(profile, each) for each in observations)
    return sum(e * e / 2 if e < _NOISE else _NOISE * (e - _NOISE / 2) for e in errors)


def _fit_terms(observations: Sequence[Observation], settings: Profile, flat_tokens: int) -> Profile:
    rows = [
        list(map(sum, zip(*(_counts(work, flat_tokens) for work in each.steps), strict=True)))
        for each in observations
    ]
    times = [each.ms for each in observations]
    weights = [1 / ms**2 for ms in times]
    for _ in range(_REWEIGHTINGS):
        terms = _non_negative_least_squares(rows, times, weights)
        pairs = ((_dot(row, terms), ms) for row, ms in zip(rows, times, strict=True))
        weights = list(itertools.starmap(_weight, pairs))
    rounded: dict[str, Any] = {
        name: float(f"{min(term, MOST[name]):.4g}")
        for name, term in zip(_TERMS, terms, strict=True)
    }
    return replace(settings, **rounded)


def _weight(fitted: float, measured: float) -> float:
    # Dividing by the measured time instead would favour the repeats that happened to be quick.
    scale = fitted or measured
    return _NOISE / max(abs(measured - fitted) / scale, _NOISE) / scale**2


def _counts(work: Work, flat_tokens: int) -> _Vector:
    """Return how often each of `_TERMS` counts. No observed step both decodes and has a prompt."""
    attention = (work.attended_tokens, work.prompt_pairs)
    if work.decoded_tokens + work.prompt_tokens <= flat_tokens:
        return (0, 0, 0, 0, *attention, 1)
    return (not work.prompts, work.prompts > 0, work.prompt_tokens, work.sequences, *attention, 0)


def _non_negative_least_squares(
    rows: Sequence[_Vector], times: _Vector, weights: _Vector
) -> _Vector:
    """With so few terms, every choice of those that are not zero can be tried."""
    columns = list(zip(*rows, strict=True))
    weighted = [list(map(operator.mul, column, weights)) for column in columns]
    # These are the normal equations, each with its right side last.
    equations = [[_dot(left, right) for right in (*columns, times)] for left in weighted]
    best, best_gain, indices = dict[int, float](), 0.0, range(len(columns))
    for chosen in (each for n in indices for each in itertools.combinations(indices, n + 1)):
        terms = _solve([[equations[i][j] for j in (*chosen, -1)] for i in chosen])
        if terms and min(terms) > 0:
            gain = _dot(terms, [equations[i][-1] for i in chosen])  # The error falls by this much.
            if gain > best_gain * (1 + 1e-9):
                best, best_gain = dict(zip(chosen, terms, strict=True)), gain
    return [best.get(index, 0.0) for index in indices]


def _solve(equations: list[list[float]]) -> _Vector | None:
    """Eliminate in order, as normal equations allow. Return None if one follows from the others."""
    diagonal = [row[at] for at, row in enumerate(equations)]
    for at in range(len(equations)):
        pivot = equations[at]
        if pivot[at] <= 1e-10 * diagonal[at]:
            return None
        for other, row in enumerate(equations):
            if other != at:
                factor = row[at] / pivot[at]
                equations[other] = [a - factor * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] / row[at] for at, row in enumerate(equations)]


def _dot(left: _Vector, right: _Vector) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))
