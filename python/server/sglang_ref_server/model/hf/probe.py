"""The start-up probe: a model must answer from our cache as it does in a single pass."""

import contextlib
import dataclasses
import itertools
import logging
import math
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...config import StartupError
from ...engine.runner import Span
from ..device import shortage_as_memory_error
from .cache_layout import CacheLayout
from .decoder import Decoder
from .loading import max_positions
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
_LENGTH_SETTINGS = re.compile(r".*window(_size)?|(.*_)?chunk_size|index(er)?_(topk|budget)")
_SHORTEST, _LONGEST = 11, 128
_PAGE_SIZE = 4
_ROWS = 3  # So many of each span's last tokens are compared.
# After their first pieces, three sequences gain so many tokens in each step.
_STEPS = ((3, 3, 0), (1, 1, 1), (1, 1, 1), (5, 2, 2), (0, 0, 1), (0, 0, 1))
_FORK_STEP = 1  # Before this step, the third sequence starts again as a copy of the first.


def choose_batching(
    decoder: Decoder, layout: CacheLayout, forward: Forward, fastest: Batching
) -> tuple[Batching, Callable[[], bool]]:
    """Return the fastest way to run the model that gives the right answer, or refuse the model.

    The function that comes with it tells whether the model still gives its present answer.
    """
    name, tolerance = type(decoder.model).__name__, _TOLERANCE[decoder.model.dtype]
    distances = _distances(probe := _Probe(decoder, layout, forward), fastest)
    if min(distances.values()) > tolerance and layout.has_indexer:
        # Which of two tied tokens an indexer picks depends on the length of the pass. If that is
        # all that differs, the passes of transformers' `generate` give its answer every time.
        with _StableTopK():
            unpadded = dataclasses.replace(fastest, pads_below=0, as_generate=True)
            distances = _distances(probe := _Probe(decoder, layout, forward), unpadded)
    best = min(distances.values())
    if best == math.inf:
        raise StartupError(f"{name} gives logits that are not finite")
    if best > tolerance:
        raise StartupError(
            f"{name} answers differently from a cache than in a single pass: "
            f"its logits differ by {best:.2g} of their size, and {tolerance} is allowed"
        )
    limit = min(max(_EXACT, _NOISE_FACTOR * best), tolerance)
    way = next(way for way, distance in distances.items() if distance <= limit)
    if way.as_generate:
        _log.warning("%s's indexer has ties, so prompts are neither chunked nor cached", name)
    if way.token_by_token:
        _log.warning("%s goes on from a cache one token at a time, which is slow", name)
    if way.pads_below < fastest.pads_below:
        _log.warning("%s cannot be padded, so fewer requests share a pass", name)

    def is_unchanged() -> bool:
        with _StableTopK() if way.as_generate else contextlib.nullcontext():
            return probe.distance(way) <= min(max(limit, _NOISE_FACTOR * distances[way]), tolerance)

    return way, is_unchanged


def single_pass_check(model: Any, context_length: int) -> Callable[[], bool]:
    """Return a function that tells whether an encoder still gives its present answer."""
    vocabulary = range(min(len(model.get_input_embeddings().weight), 200))
    ids = torch.tensor([random.Random(0).choices(vocabulary, k=min(_SHORTEST, context_length))])
    run = partial(model, input_ids=ids, attention_mask=torch.ones_like(ids))
    with torch.inference_mode():
        wanted = run()[0]
    return lambda: bool((run()[0] - wanted).norm() <= _EXACT * wanted.norm())


def _distances(probe: "_Probe", fastest: Batching) -> dict[Batching, float]:
    """Try ever slower ways, until one is exact."""
    unpadded = dataclasses.replace(fastest, pads_below=0)
    ways = [fastest, unpadded, dataclasses.replace(unpadded, most_spans=1)]
    ways += [dataclasses.replace(way, token_by_token=True) for way in ways]
    distances: dict[Batching, float] = {}
    failures: list[Exception] = []
    for way in dict.fromkeys(ways):
        try:
            with shortage_as_memory_error():
                distances[way] = probe.distance(way)
        except MemoryError:
            raise
        except Exception as error:  # transformers raises every kind.
            failures.append(error)
        if distances.get(way, math.inf) <= _EXACT:
            break
    if not distances:
        raise failures[-1]
    return distances


class _StableTopK(TorchFunctionMode):
    """Makes `topk` on this thread give a tie to the earlier entry."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = func in (torch.topk, Tensor.topk)
        return (_stable_topk if is_topk else func)(*args, **kwargs or {})


def _stable_topk(scores: Tensor, k: int, dim: int = -1, largest: bool = True, **_: Any) -> Any:
    values, indices = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


class _Probe:
    """Three sequences and their logits from single passes."""

    def __init__(self, decoder: Decoder, layout: CacheLayout, forward: Forward) -> None:
        self._decoder, self._layout, self._forward = decoder, layout, forward
        first = _first_length(decoder.model.config)
        self._steps = ((first, 1, 1), *_STEPS)
        length = sum(max(counts) for counts in self._steps)
        draw, vocabulary = random.Random(0), range(min(decoder.vocab_size, 200))
        self._ids = [draw.choices(vocabulary, k=length) for _ in range(3)]
        self._shared = sum(counts[0] for counts in self._steps[: _FORK_STEP + 1])
        self._ids[2][: self._shared] = self._ids[0][: self._shared]
        self._expected = [self._single_pass(ids) for ids in self._ids]
        # The third sequence ends alone on adjacent pages, which the model gets without a copy.
        pages = math.ceil(length / _PAGE_SIZE)
        self._pages = [range(0, 2 * pages, 2), range(1, 2 * pages, 2), range(2 * pages, 3 * pages)]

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
    room = max_positions(config) - sum(max(counts) for counts in _STEPS)
    settings = vars(config.get_text_config())
    lengths = (value for name, value in settings.items() if _LENGTH_SETTINGS.fullmatch(name))
    passable = (each + 1 for each in lengths if isinstance(each, int) and each <= _LONGEST)
    return max(min(max([_SHORTEST, *passable]), room), 1)
