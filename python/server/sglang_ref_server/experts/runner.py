"""The table and the record of experts around a runner's steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..backend import LoadedModel, Router
from ..config import ServerConfig
from ..engine.runner import Outcome, Runner, Span, StepPlan
from .record import Counts, StepRecord
from .table import ExpertTable


def with_experts(
    model: LoadedModel,
    router: Router,
    config: ServerConfig,
    save: Callable[[Counts, Path], None] | None,
) -> LoadedModel:
    """`save` writes a dump. Without it, nothing is recorded."""
    routing, size = router.routing, config.expert_distribution_recorder_buffer_size
    keeps = config.enable_return_routed_experts
    table = ExpertTable(routing, model.runner.capacity) if keeps else None
    record = StepRecord(routing, size, save) if save else None
    return replace(
        model,
        runner=ExpertRunner(model.runner, router, table, record),
        capabilities=replace(
            model.capabilities, routing=routing if keeps else None, expert_record=record
        ),
    )


class ExpertRunner:
    """A `Runner` that listens to the router of the one that it wraps, on the engine's thread.

    The table gets every token, asked for or not, since a later request may find it in the cache.
    """

    def __init__(
        self, runner: Runner, router: Router, table: ExpertTable | None, record: StepRecord | None
    ) -> None:
        self._runner, self._router, self._table, self._record = runner, router, table, record
        token_bytes = runner.capacity.token_bytes + (table.row_bytes if table else 0)
        self.capacity = replace(runner.capacity, token_bytes=token_bytes)

    def run(self, plan: StepPlan) -> list[Outcome]:
        if (table := self._table) is None:
            return self._run(plan)
        table.copy_pages(plan.page_copies)
        plan = replace(plan, kv_imports=list(map(table.split, plan.kv_imports)))
        outcomes = self._run(plan)
        return [_with_rows(table, *pair) for pair in zip(plan.spans, outcomes, strict=True)]

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        kv, tokens = self._runner.read_pages(page_ids), len(page_ids) * self.capacity.page_size
        return self._table.join(kv, page_ids, tokens) if self._table else kv

    def _run(self, plan: StepPlan) -> list[Outcome]:
        table, record = self._table, self._record if self._record and self._record.is_on else None
        choices: list[NDArray[np.integer]] = []

        def listen(span: Span, chosen: NDArray[np.integer]) -> None:
            choices.append(chosen)
            if table:
                table.store(span, chosen)

        self._router.listener = listen if table or record else None
        try:
            outcomes = self._runner.run(plan)
        finally:
            self._router.listener = None
        if record and choices:
            record.add(choices)
        return outcomes


def _with_rows(table: ExpertTable, span: Span, outcome: Outcome) -> Outcome:
    if span.exports_kv:
        outcome = outcome._replace(kv=table.join(outcome.kv, span.page_ids, span.end - 1))
    if span.experts_from is not None:
        rows = table.read(span.page_ids, range(span.experts_from, span.end))
        outcome = outcome._replace(experts=rows)
    return outcome
