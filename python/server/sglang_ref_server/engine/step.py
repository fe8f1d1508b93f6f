"""Builds one step's plan from the samples that the planner has given room."""

from collections.abc import Hashable, Sequence

from .cache.pages import KvPages
from .corpus import Corpus
from .job import Sample
from .kv_imports import find_import, take_import
from .prefill_budget import PrefillBudget
from .runner import Capacity, DecodeBatch, StepPlan


class Step:
    """A plan and its samples, on the engine's thread.

    The steady samples become the rows of the plan's batch. Each other sample gets a span.
    """

    def __init__(self, kv: KvPages, capacity: Capacity) -> None:
        self._kv, self._capacity = kv, capacity
        self.plan = StepPlan([], [])
        self.steady: list[Sample] = []  # Row i of `plan.batch` belongs to sample i.
        self.others: list[Sample] = []  # Span i of `plan.others` belongs to sample i.
        self.pages_under_way: set[Hashable] = set()
        self.imported_tokens = 0

    @property
    def is_empty(self) -> bool:
        return not (self.steady or self.others)

    @property
    def samples(self) -> list[Sample]:
        """Span i of `plan.spans` belongs to sample i."""
        return self.steady + self.others

    def add(self, sample: Sample, budget: PrefillBudget) -> None:
        """Compute as much of a sample as the budget allows. It must have its pages."""
        table, end = sample.table, len(sample)
        if end - table.computed > 1 or not sample.job.forked:
            end = self._plan_prefill(sample, budget)
            if end == table.computed:
                return
        self._kv.claim_slot(table, self.plan.state_copies)
        if sample.is_steady:
            table.steady_until = self._kv.room_end(table)
            self.steady.append(sample)
        else:
            self._add_span(sample, end)

    def add_drafts(self, limit: int, corpora: Sequence[Corpus]) -> None:
        """Add drafts in the room that is left. They preempt nobody, and a full step has none."""
        plan = self.plan
        spare = max(self._capacity.cheap_step_tokens, limit + 1)
        spare -= len(self.steady) + sum(len(span.token_ids) for span in plan.others)
        if spare <= 0:
            return
        spans = dict(zip(self.others, plan.others, strict=True))
        for sample in sorted(self.samples, key=lambda each: -each.priority):
            span, end = spans.get(sample), len(sample)
            if spare > 0 and sample.job.forked and (span is None or span.end == end):
                draft = sample.draft(min(spare, limit), corpora)
                if draft and self._kv.reserve(sample.table, end + len(draft), plan.page_copies):
                    if span is None:
                        self.steady.remove(sample)
                        self._add_span(sample, end)
                        span = plan.others[-1]
                    span.token_ids = (*span.token_ids, *draft)
                    span.picks += [sample.next_pick(draft[: n + 1]) for n in range(len(draft))]
                    spare -= len(draft)

    def complete(self) -> StepPlan:
        plan, steady = self.plan, self.steady
        tables = [each.table for each in steady]
        plan.batch = DecodeBatch(
            requests=[each.request for each in steady],
            tables=tables,
            token_ids=[each.output[-1] for each in steady],
            positions=[table.computed for table in tables],
            uniforms=[
                0.0 if each.draws is None else each.draws[len(each.output)] for each in steady
            ],
            picks={row: each.next_pick() for row, each in enumerate(steady) if each.needs_pick},
        )
        if all(each.request.sampling.greedy_in_batch for each in self.samples):
            self._make_greedy()
        return plan

    def _make_greedy(self) -> None:
        for row, pick in self.plan.batch.picks.items():
            pick.sampling = self.steady[row].job.greedy_sampling
        for sample, span in zip(self.others, self.plan.others, strict=True):
            for pick in span.picks:
                if pick.sampling.greedy_in_batch:
                    pick.sampling = sample.job.greedy_sampling

    def _add_span(self, sample: Sample, end: int) -> None:
        self.plan.others.append(sample.span(sample.table.computed, end))
        self.others.append(sample)

    def _plan_prefill(self, sample: Sample, budget: PrefillBudget) -> int:
        """Plan any import of KV, and return the position up to which the step computes."""
        job, table, length = sample.job, sample.table, len(sample)
        kv, capacity = self._kv, self._capacity
        token_bytes = capacity.token_bytes if capacity.abilities.resumes_at_pages else 0
        found = None if job.forked else find_import(sample, kv.epoch, token_bytes)
        start = found.positions.stop if found else table.computed
        count = length - start
        if count > 1:  # A single token is never made to wait for the budget.
            granted = budget.take_whole(count) if capacity.whole_prompts else budget.take(count)
            self.pages_under_way.add(kv.next_page(table, sample.page_key, length))
            if not granted:
                return table.computed
            conditioning = job.request.conditioning
            end = conditioning.chunk_end(
                start, start + kv.cut(table, granted, length, conditioning)
            )
            count = budget.settle(granted, end - start)
        if found:  # Only with a span does a failure of the import fail the sample.
            self.plan.kv_imports.append(found)
            self.imported_tokens += take_import(sample, found)
        return start + count
