"""Finds the token that a uniform number falls on, in each row of probabilities."""

import math

import numpy as np
import numpy.typing as npt

from .language import Floats

Ids = npt.NDArray[np.intp]
Uniforms = npt.NDArray[np.float64]

_FEW_VALUES = 4096  # Up to this size, blocks save less than their extra calls cost.
# Two orders of summing differ by less than this share of the total, for each value summed.
_ROUNDING = 2.0**-50


def draw(probabilities: Floats, uniforms: Uniforms) -> Ids:
    """Return what `draw_in_order` does, but sum whole blocks first, as numpy's cumsum is slow."""
    if probabilities.size <= _FEW_VALUES:
        return draw_in_order(probabilities, uniforms)
    count, width = probabilities.shape
    rows, size = np.arange(count), math.isqrt(width)
    starts = np.arange(0, width, size)
    sums = np.add.reduceat(probabilities, starts, axis=1, dtype=np.float64)
    ends = sums.cumsum(axis=1)
    targets, margins = uniforms * ends[:, -1], _ROUNDING * (width + 2) * ends[:, -1]
    blocks = (ends > targets[:, None]).argmax(axis=1)
    targets -= ends[rows, blocks] - sums[rows, blocks]

    ids = starts[blocks, None] + np.arange(size)
    values = probabilities[rows[:, None], np.minimum(ids, width - 1)] * (ids < width)
    excess = values.cumsum(axis=1, dtype=np.float64) - targets[:, None]
    places = (excess > 0).argmax(axis=1)
    chosen: Ids = ids[rows, places]

    # Only where a target lies this close to a token's edge could the order of the sums matter.
    above = excess[rows, places]
    unsure = ~((above > margins) & (values[rows, places] - above > margins))
    if unsure.any():
        chosen[unsure] = draw_in_order(probabilities[unsure], uniforms[unsure])
    return chosen


def draw_in_order(probabilities: Floats, uniforms: Uniforms) -> Ids:
    """Return each row's first token whose cumulative share exceeds the row's number."""
    cumulative = probabilities.cumsum(axis=1, dtype=np.float64)
    chosen: Ids = (cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1)
    return chosen
