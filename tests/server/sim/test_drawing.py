"""Drawing by blocks picks the token that a plain running sum picks."""

import itertools

import numpy as np
import pytest

from sglang_ref_server.sim.drawing import draw


def by_running_sum(row, uniform):
    sums = list(itertools.accumulate(row))
    return next((at for at, each in enumerate(sums) if each > uniform * sums[-1]), 0)


@pytest.mark.parametrize("width", [64, 259, 1001])
def test_blocks_change_no_draw_even_at_a_tokens_edge(width):
    random, count = np.random.default_rng(width), 200
    rows = np.exp(random.normal(0, 12, (count, width))).astype(np.float32)
    rows[random.random(rows.shape) < 0.3] = 0
    rows[0], rows[1], rows[2, :-1], rows[2, -1] = 0, np.nan, 0, 1
    sums = rows.cumsum(axis=1, dtype=np.float64)
    with np.errstate(all="ignore"):
        edges = sums[range(count), random.integers(width, size=count)] / sums[:, -1]
        near = (edges, np.nextafter(edges, 0), np.nextafter(edges, 1))
        for uniforms in (random.random(count), np.zeros(count), *near):
            expected = list(map(by_running_sum, rows.tolist(), uniforms.tolist()))
            assert draw(rows, uniforms).tolist() == expected
