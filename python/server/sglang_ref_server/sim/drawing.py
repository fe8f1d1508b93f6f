"""Finds the token that a uniform number falls on, in each row of probabilities."""

import math

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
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
    sums = np.add.reduceat(probabilities, np.arange(0, width, size), axis=1, dtype=np.float64)
    ends = sums.cumsum(axis=1)
    targets, margins = uniforms * ends[:, -1], _ROUNDING * (width + 2) * ends[:, -1]
    blocks = (ends > targets[:, None]).argmax(axis=1)
    targets -= (ends - sums)[rows, blocks]

    # A row's last block may reach into the next row. A token from there counts as unsure.
    starts = blocks * size
    values = probabilities.take((rows * width + starts)[:, None] + np.arange(size), mode="clip")
    shares = values.cumsum(axis=1, dtype=np.float64)
    places = (shares > targets[:, None]).argmax(axis=1)
    chosen: Ids = starts + places

    # Only where a target lies this close to a token's edge could the order of the sums matter.
    above = shares[rows, places] - targets
    unsure = ~(np.minimum(above, values[rows, places] - above) > margins) | (chosen >= width)
    if unsure.any():
        chosen[unsure] = draw_in_order(probabilities[unsure], uniforms[unsure])
    return chosen


def draw_in_order(probabilities: Floats, uniforms: Uniforms) -> Ids:
    """Return each row's first token whose cumulative share exceeds the row's number."""
    cumulative = probabilities.cumsum(axis=1, dtype=np.float64)
    chosen: Ids = (cumulative > uniforms[:, None] * cumulative[:, -1:]).argmax(axis=1)
    return chosen
