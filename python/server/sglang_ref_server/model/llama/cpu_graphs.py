"""Small steps as replays of the kernel calls of an earlier step with the same shape.

On a CPU, the Python between the calls takes a sixth of such a step, and each call would have to win
the interpreter's lock back from the event loop.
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
_MOST_RECORDINGS = 256

Recording = tuple[Tensor, Callable[[], None]]


@runtime_checkable
class Recorder(Protocol):
    def record(self, work: Callable[[], Tensor]) -> Recording:
        """Run the work. Returns its result, and a function that computes that again in place."""


class ReplayedSteps:
    """A `Forward` whose result is valid until its next call."""

    def __init__(self, eager: EagerForward, recorder: Recorder) -> None:
        self._eager, self._recorder = eager, recorder
        self._recordings: OrderedDict[Hashable, tuple[Tensor, Recording]] = OrderedDict()

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        eager, tokens = self._eager, sum(len(span.token_ids) for span in spans)
        if tokens > _MOST_TOKENS or has_inserts(spans):
            return eager(spans)
        width = 1 << max(len(span.page_ids) for span in spans).bit_length()
        batch = build_batch(spans, eager.page_size, eager.rope_table.device, width)
        # An adapter's serial never returns, so no recording is replayed on freed weights.
        runs = [(rows.start, rows.stop, adapter.serial) for rows, adapter in adapter_runs(spans)]
        shape = (tokens, len(spans), width, *runs)
        if shape in self._recordings:
            self._recordings.move_to_end(shape)
            inputs, (hidden, replay) = self._recordings[shape]
            inputs.copy_(batch.buffer)
            replay()
            return hidden
        recording = self._recorder.record(lambda: eager.run_batch(batch))
        self._recordings[shape] = batch.buffer, recording
        if len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        return recording[0]
