"""How many tokens each expert gets in each step."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..backend import Routing

Counts = NDArray[np.int32]


class StepRecord:
    """The `ExpertRecord` of SGLang's mode `stat`, on the engine's thread.

    It is a ring of `size` steps, in which a new step replaces the oldest. A size of -1 has no end.
    """

    def __init__(self, routing: Routing, size: int, save: Callable[[Counts, Path], None]) -> None:
        self._routing, self._size, self._save = routing, size, save
        self._steps: dict[int, Counts] = {}
        self._added = 0
        self.is_on = False

    def start(self) -> None:
        self._steps, self._added, self.is_on = {}, 0, True

    def stop(self) -> None:
        self.is_on = False

    def add(self, chosen: Sequence[NDArray[np.integer]]) -> None:
        """Count one step's choices, each of which is [tokens, sparse layers, top_k]."""
        routing, ids = self._routing, np.concatenate(chosen)
        cells = ids + np.array(routing.sparse_layers)[:, None] * routing.experts
        # Some routers have an id beyond the experts, with which a token skips them.
        cells = cells[(ids >= 0) & (ids < routing.experts)]
        counts = np.bincount(cells, minlength=routing.layers * routing.experts)
        place = self._added % self._size if self._size > 0 else self._added
        self._steps[place] = counts.astype(np.int32).reshape(routing.layers, routing.experts)
        self._added += 1

    def take(self) -> Callable[[Path], None]:
        steps, self._steps, self._added = self._steps, {}, 0
        shape = (max(self._size, len(steps)), self._routing.layers, self._routing.experts)

        def write(path: Path) -> None:
            counts = np.zeros(shape, np.int32)
            for place, step in steps.items():
                counts[place] = step
            self._save(counts, path)

        return write
