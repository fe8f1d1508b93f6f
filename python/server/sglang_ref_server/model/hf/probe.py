"""The start-up probe: a model must answer from our cache as it does in a single pass."""

import dataclasses
import itertools
import logging
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...config import StartupError
from ...engine.runner import Span
from .cache_layout import CacheLayout
from .decoder import Decoder
from .passes import Batching
from .pools import Pools

_log = logging.getLogger(__name__)

Forward = Callable[[Sequence[Span], Pools, Batching], Tensor]

# Distances between logits are relative to their norm. Below this one, only rounding differs.
_EXACT = 1e-4
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.05, torch.bfloat16: 0.25}
# Rounding in 16 bits could hide a fault, so a way must also come this close to the best way.
_NOISE_FACTOR = 3
# Attention changes past the lengths that these settings give. The probe passes the short ones.
_LENGTH_SETTINGS = ("sliding_window", "attention_chunk_size", "index_topk", "window_size")
_SHORTEST, _LONGEST = 11, 128
_PAGE_SIZE = 4
_ROWS = 3  # So many of each span's last tokens are compared.
# After their first pieces, three sequences gain so many tokens in each step.
_STEPS = ((3, 3, 0), (1, 1, 1), (1, 1, 1), (5, 2, 2), (0, 0, 1))
_FORK_STEP = 1  # Before this step, the third sequence starts again as a copy of the first.


def choose_batching(
    decoder: Decoder, layout: CacheLayout, forward: Forward, fastest: Batching
) -> Batching:
    """Return the fastest way to run the model that gives the right answer, or refuse the model."""
    probe, name = _Probe(decoder, layout, forward), type(decoder.model).__name__
    distances: dict[Batching, float] = {}
    failure: Exception | None = None
    for way in _ways(fastest):
        try:
            distances[way] = probe.distance(way)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # transformers raises every kind.
            failure = error
        if distances.get(way, math.inf) <= _EXACT:
            break
    if failure and not distances:
        raise failure
    best, tolerance = min(distances.values()), _TOLERANCE[decoder.model.dtype]
    if best > tolerance:
        raise StartupError(
            f"{name} answers differently from a cache than in a single pass: "
            f"its logits differ by {best:.2g} of their size, and {tolerance} is allowed"
        )
    limit = min(max(_EXACT, _NOISE_FACTOR * best), tolerance)
    way = next(way for way, distance in distances.items() if distance <= limit)
    if way.token_by_token:
        _log.warning("%s goes on from a cache one token at a time, which is slow", name)
    if way.pads_below < fastest.pads_below:
        _log.warning("%s cannot be padded, so fewer requests share a pass", name)
    return way


def _ways(fastest: Batching) -> list[Batching]:
    unpadded = dataclasses.replace(fastest, pads_below=0)
    ways = [fastest, unpadded, dataclasses.replace(unpadded, most_spans=1)]
    return ways + [dataclasses.replace(way, token_by_token=True) for way in ways]


class _Probe:
    """Three sequences and their logits from single passes."""

    def __init__(self, decoder: Decoder, layout: CacheLayout, forward: Forward) -> None:
        self._decoder, self._layout, self._forward = decoder, layout, forward
        first = _first_length(decoder.model.config.get_text_config())
        self._steps = ((first, 1, 1), *_STEPS)
        length = sum(max(counts) for counts in self._steps)
        draw, vocabulary = random.Random(0), range(min(decoder.vocab_size, 200))
        self._ids = [draw.choices(vocabulary, k=length) for _ in range(3)]
        self._shared = sum(counts[0] for counts in self._steps[: _FORK_STEP + 1])
        self._ids[2][: self._shared] = self._ids[0][: self._shared]
        self._expected = [self._single_pass(ids) for ids in self._ids]
        self._pages = [range(row, 3 * math.ceil(length / _PAGE_SIZE), 3) for row in range(3)]

    def distance(self, way: Batching) -> float:
        pools = Pools(self._layout, sum(map(len, self._pages)), _PAGE_SIZE, 3)
        for pool in itertools.chain(pools.tokens.values(), pools.states.values()):
            pool.fill_(math.nan if pool.is_floating_point() else 1)  # Nothing may read these.
        starts, hidden, expected = [0, 0, 0], [], []
        for step, counts in enumerate(self._steps, -1):
            if step == _FORK_STEP:
                pools.copy_pages(list(zip(self._pages[0], self._pages[2], strict=True)))
                pools.copy_states([(0, 2)])
                starts[2] = self._shared
            rows = [row for row, count in enumerate(counts) if count]
            spans = [self._span(row, starts[row], counts[row]) for row in rows]
            parts = self._forward(spans, pools, way).split_with_sizes([counts[r] for r in rows])
            for row, span, part in zip(rows, spans, parts, strict=True):
                hidden.append(part[-_ROWS:])
                expected.append(self._expected[row][span.start : span.end][-_ROWS:])
                starts[row] = span.end
        found, wanted = self._decoder.logits(torch.cat(hidden)), torch.cat(expected)
        # A head may rule tokens out with the lowest number that there is.
        possible = ~((wanted < -1e30) & (found < -1e30))
        distance = float((found - wanted)[possible].norm() / wanted[possible].norm())
        return distance if math.isfinite(distance) else math.inf

    def _span(self, row: int, start: int, count: int) -> Span:
        ids = self._ids[row][start : start + count]
        return Span(ids, start, self._pages[row], [], state_slot=row)

    def _single_pass(self, ids: list[int]) -> Tensor:
        inputs = torch.tensor([ids], device=self._decoder.device)
        logits: Tensor = self._decoder.model(input_ids=inputs, use_cache=False).logits[0]
        return logits.float()


def _first_length(config: Any) -> int:
    lengths = (getattr(config, name, None) for name in _LENGTH_SETTINGS)
    passable = (each + 1 for each in lengths if isinstance(each, int) and each <= _LONGEST)
    return max(_SHORTEST, *passable, 0)
