"""Made-up routed experts for sim, which a test can work out from the tokens alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend import Routing
from ..engine.runner import Outcome, Runner, Span, StepPlan

_SMALL = Routing(layers=3, top_k=2, experts=64, sparse_layers=(1, 2))


class RoutedSim:
    """A `Runner` that is also its own `Router`, on the engine's thread."""

    def __init__(self, runner: Runner, routing: Routing = _SMALL) -> None:
        self._runner, self.capacity, self.routing = runner, runner.capacity, routing
        self.listener: Callable[[Span, Any], None] | None = None

    def run(self, plan: StepPlan) -> list[Outcome]:
        outcomes, routing = self._runner.run(plan), self.routing
        offsets = np.array(routing.sparse_layers)[:, None] * routing.top_k + range(routing.top_k)
        if self.listener:
            for span in plan.spans:
                sums = np.array(span.token_ids) + range(span.start, span.end)
                self.listener(span, (sums[:, None, None] + offsets) % routing.experts)
        return outcomes

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        return self._runner.read_pages(page_ids)
