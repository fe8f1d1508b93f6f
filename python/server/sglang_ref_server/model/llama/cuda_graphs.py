"""CUDA graphs for decode steps, with one graph for each bucket of batch sizes."""

import bisect
import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...engine.runner import Span
from ..batch import Batch, build_batch
from ..device import CAPTURE_LOCK
from ..inserts import has_inserts
from ..page_tables import PageTables
from .forward import EagerForward

Work = Callable[[], Tensor]
# A capture returns a function that repeats the work on the same memory, without its Python.
Capture = Callable[[Work], Work]

# Past the last bucket, a step is long enough to hide the launches that a graph would save.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)


class CudaCapture:
    """A `Capture` on CUDA. Its graphs share memory, so each overwrites the others' results."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # This outer block also restores the stream after a failed capture.
        with CAPTURE_LOCK, torch.cuda.stream(self._stream), _collector_paused():
            # Kernels compile and cuBLAS allocates on first use, and no graph may include that.
            work()
            # "thread_local" leaves other engines in this process free to use the GPU meanwhile.
            with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing a stopped engine's graphs in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class DecodeGraphs:
    """A `Forward` that pads a plain decode step to a bucket's size and launches its graph.

    Other steps go to `eager`. A graph ends with the output head, and its results are valid until
    the next call. Padding rows store their keys and values in `spare_page`, which no request may
    own.
    """

    def __init__(
        self,
        eager: EagerForward,
        capture: Capture,
        spare_page: int,
        max_spans: int,
        vocab_size: int,
    ) -> None:
        self._eager = eager
        device, self._page_size = eager.rope_table.device, eager.page_size
        self._sizes = _BUCKETS[: bisect.bisect_left(_BUCKETS, max_spans) + 1]
        # Each row has its own edition, or the page table would copy one row to the rest each step.
        self._padding = [
            Span([0], 0, [spare_page], [], pages_edition=object()) for _ in range(self._sizes[-1])
        ]
        shape = (self._sizes[-1], math.ceil(len(eager.rope_table) / eager.page_size))
        self._tables = PageTables(device, shape)
        # All graphs write their logits here. Each keeping its own would take five times as much.
        self._logits = torch.empty(self._sizes[-1], vocab_size, dtype=torch.float32, device=device)
        self._replayed: Tensor | None = None  # These hidden states have their logits there.
        self._graphs: dict[int, tuple[Batch, Work]] = {}
        for size in reversed(self._sizes):  # The smaller ones fit in the largest one's memory.
            static = self._padded([], size)
            work = partial(_with_head, eager, static, self._logits[:size])
            self._graphs[size] = static, capture(work)

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        self._replayed = None
        is_plain = all(len(s.token_ids) == 1 and not s.conditioning.adapter for s in spans)
        if len(spans) > self._sizes[-1] or not is_plain or has_inserts(spans):
            return self._eager(spans)
        size = self._sizes[bisect.bisect_left(self._sizes, len(spans))]
        static, replay = self._graphs[size]
        static.buffer.copy_(self._padded(spans, size).buffer)
        self._replayed = replay()[: len(spans)]
        return self._replayed

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of these hidden states, which the graph has if they are its result."""
        if hidden is not self._replayed:
            return self._eager.model.logits(hidden)
        self._replayed = None  # The sampler overwrites them.
        return self._logits[: len(hidden)]

    def _padded(self, spans: Sequence[Span], size: int) -> Batch:
        padded = [*spans, *self._padding[len(spans) : size]]
        return build_batch(padded, self._page_size, self._tables)


def _with_head(eager: EagerForward, batch: Batch, logits: Tensor) -> Tensor:
    hidden = eager.run_batch(batch)
    eager.model.logits(hidden, out=logits)
    return hidden
