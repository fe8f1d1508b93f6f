"""Graphs on the CPU: a small step repeats the kernel calls of an earlier one of the same shape.

Without a graph, the Python between the calls takes a sixth of such a step, and each call has to win
the GIL back from the event loop.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from ...engine.runner import Span
from ..batch import build_batch
from ..inserts import has_inserts
from ..lora import adapter_runs
from .forward import EagerForward

_MOST_TOKENS = 64
_MOST_GRAPHS = 256

Graph = tuple[Tensor, Callable[[], None]]


@runtime_checkable
class Capturer(Protocol):
    """Ops that can capture their kernel calls as a graph."""

    def capture(self, work: Callable[[], Tensor]) -> Graph:
        """Run the work. Return its result, and a function that computes that again in place."""


class CpuGraphs:
    """A `Forward` that captures a graph for each shape of small step, and keeps the latest.

    Its result is valid until its next call. Graphs contain raw addresses, so the model drops this
    object when its weights or KV pool change. It lives on the engine's thread.
    """

    def __init__(self, eager: EagerForward, capturer: Capturer) -> None:
        self._eager, self._capturer = eager, capturer
        self._graphs: OrderedDict[Hashable, tuple[Tensor, Graph]] = OrderedDict()
        self._table = eager.tables.table  # Every graph reads its pages here.

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        eager, tokens = self._eager, sum(len(span.token_ids) for span in spans)
        if tokens > _MOST_TOKENS or has_inserts(spans):
            return eager(spans)
        batch = build_batch(spans, eager.page_size, eager.tables)
        if self._table is not eager.tables.table:  # It has grown, and so moved.
            self._table = eager.tables.table
            self._graphs.clear()
        # An adapter's serial is never reused, so no graph is launched on freed weights.
        runs = [(rows.start, rows.stop, adapter.serial) for rows, adapter in adapter_runs(spans)]
        shape = (tokens, len(spans), *runs)
        if shape in self._graphs:
            self._graphs.move_to_end(shape)
            inputs, (hidden, launch) = self._graphs[shape]
            inputs.copy_(batch.buffer)
            launch()
            return hidden
        graph = self._capturer.capture(lambda: eager.run_batch(batch))
        self._graphs[shape] = batch.buffer, graph
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return graph[0]
