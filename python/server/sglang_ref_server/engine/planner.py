"""Decides which samples get pages, and which of their tokens each step computes."""

import bisect
import itertools
from collections import deque
from collections.abc import Hashable, Sequence

from .cache.pages import PageTable
from .cache.recurrent import RecurrentPages, pages_for
from .corpus import Corpus
from .job import Job, Sample
from .kv_imports import find_import, take_import
from .load import Limits
from .parking import ParkedJobs
from .prefill_budget import PrefillBudget
from .runner import Capacity, StepPlan
from .waiting import WaitingLine


class Planner:
    """Admits, preempts and parks samples, and builds each step's plan, on the engine's thread.

    A sample is waiting, active or parked, and only this class moves it. A job is parked as a
    whole. Until a job forks, its sample 0 stands for all its samples.
    """

    def __init__(self, capacity: Capacity, limits: Limits) -> None:
        self.limits = limits
        self._whole_prompts, self._can = capacity.whole_prompts, capacity.abilities
        self._token_bytes = capacity.token_bytes if self._can.resumes_at_pages else 0
        self._drafting_step_tokens = max(capacity.cheap_step_tokens, limits.draft_tokens + 1)
        self.kv = pages_for(capacity, cache_prefixes=limits.cache_prefixes)
        self.recurrent = self.kv if isinstance(self.kv, RecurrentPages) else None
        self.waiting = WaitingLine()
        self.corpora: Sequence[Corpus] = ()
        # Active samples have pages, and are ordered by priority and then oldest first. Forks and
        # higher priorities can push the list past max_running. The samples beyond that keep their
        # pages and wait their turn.
        self._active: list[Sample] = []
        self._reach = 0  # The last step can have ended only this many of the first active samples.
        self.parked = ParkedJobs()
        self.planned: list[Sample] = []  # Span i of the last plan belongs to sample i.
        # These samples shared a step that failed, each with a span that ended at this position.
        self._suspects: deque[tuple[Sample, int]] = deque()
        self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self._short_of_pages = False
        self.admits = True  # If unset, the waiting samples stay where they are.

    @property
    def active(self) -> Sequence[Sample]:
        return self._active

    @property
    def queue_is_full(self) -> bool:
        # A burst that is about to run is not a queue.
        free = 0 if self._short_of_pages else max(self.limits.max_running - len(self._active), 0)
        unstarted = len(self.waiting) - self.waiting.retracted  # Each stands for a whole request.
        return unstarted + len(self.parked) >= self.limits.max_queued + free

    def add(self, sample: Sample) -> None:
        cached = self.kv.cached_length(sample.page_key, sample.reusable_tokens)
        self.waiting.add(sample, cached, retracted=False)

    def remove(self, job: Job) -> None:
        self._withdraw(job)
        self._release(job, list(job.samples.values()))

    def fork(self, first: Sample) -> list[Sample]:
        """Start the job's other samples on the prompt's pages, and return all of its samples."""
        samples = first.job.all_samples()
        if siblings := samples[1:]:
            if self._can.forks:
                tables = self.kv.fork(first.table, len(siblings))
            else:
                tables = [self._cached_table(first) for _ in siblings]
            for sibling, table in zip(siblings, tables, strict=True):
                sibling.follow(first, table)
            self._reach += len(siblings)
            place = self._active.index(first) + 1
            self._active[place:place] = siblings
        return samples

    def recompute_apart(self, failed: StepPlan) -> None:
        """Forget what a failed step may have changed, and have its samples catch up one by one."""
        for sample, span in zip(self.planned, failed.spans, strict=True):
            self.kv.release(sample.table)
            sample.table = self._cached_table(sample)
            self._suspects.append((sample, span.end))

    def retire_finished(self) -> list[Sample]:
        """Release the pages of the samples that have finished, and return those samples."""
        reached = self._active[: self._reach]
        if finished := [sample for sample in reached if sample.finish is not None]:
            self._active[: self._reach] = [sample for sample in reached if sample.finish is None]
            for job, samples in itertools.groupby(finished, lambda sample: sample.job):
                self._release(job, list(samples))
        return finished

    def park(self, job: Job) -> None:
        self._withdraw(job)
        self.parked.add(job)

    def unpark(self, job: Job) -> None:
        if not self.parked.remove(job):
            return
        for sample in job.samples.values():
            if sample.table.page_ids:
                bisect.insort(self._active, sample, key=lambda each: -each.priority)
            else:
                self.waiting.add(sample, 0, retracted=True)

    def check_pages(self) -> None:
        self.kv.check([sample.table for sample in (*self._active, *self.parked.with_pages)])

    def retract_all(self) -> None:
        while self._free_parked_pages():
            pass
        while self._active:
            self._preempt_last()

    def plan(self) -> StepPlan:
        """Within a priority, running samples come first, then as many waiting ones as fit."""
        plan = StepPlan([], [])
        self.planned, self._reach = [], self.limits.max_running
        if self._suspects:
            self._add_suspect(plan)
        if not plan.spans:
            self._add_spans(plan, throttles=True)
        if not plan.spans:
            self._add_spans(plan, throttles=False)
        if self.limits.draft_tokens and self._can.rolls_back:
            self._add_drafts(plan)
        return plan

    def _add_spans(self, plan: StepPlan, *, throttles: bool) -> None:
        """Fill the plan. With `throttles`, a sample with a slow grammar sits this step out."""
        self._short_of_pages = False
        budget = PrefillBudget(self.limits.prefill_tokens_per_step, self._short_prompts_wait)
        pages_under_way: set[Hashable] = set()
        admitting = self.admits and bool(self.waiting)
        for place in range(self.limits.max_running):
            if admitting and budget.left and self._is_next(place):
                admitting = self._admit(place, pages_under_way)
            if place == len(self._active):
                break
            sample = self._active[place]
            if sample.is_steady and not self.recurrent:
                if not (self.kv.has_room(sample.table) or self._make_room(sample, plan)):
                    break
                plan.spans.append(sample.decode_span())
                self.planned.append(sample)
                continue
            if throttles and sample.job.forked and sample.is_throttled:
                continue
            if self.recurrent and not self._find_slot(sample):
                continue
            if not self._make_room(sample, plan):
                break
            self._add_span(sample, plan, budget, pages_under_way)

    def _add_span(
        self, sample: Sample, plan: StepPlan, budget: PrefillBudget, pages_under_way: set[Hashable]
    ) -> None:
        table, end = sample.table, len(sample)
        if end - table.computed > 1 or not sample.job.forked:
            end = self._plan_prefill(sample, plan, budget, pages_under_way)
            if end == table.computed:
                return
        if self.recurrent:
            table.state_slot = self.recurrent.slots.writable(table.state_slot, plan.state_copies)
        plan.spans.append(sample.span(table.computed, end))
        self.planned.append(sample)

    def _plan_prefill(
        self, sample: Sample, plan: StepPlan, budget: PrefillBudget, pages_under_way: set[Hashable]
    ) -> int:
        """Plan any import of KV, and return the position up to which the step computes."""
        job, table, length = sample.job, sample.table, len(sample)
        found = None if job.forked else find_import(sample, self.kv.epoch, self._token_bytes)
        start = found.positions.stop if found else table.computed
        count = length - start
        if count > 1:  # A single token is never made to wait for the budget.
            granted = budget.take_whole(count) if self._whole_prompts else budget.take(count)
            pages_under_way.add(self.kv.next_page(table, sample.page_key, length))
            if not granted:
                return table.computed
            count, conditioning = granted, job.request.conditioning
            if self.recurrent:
                count = self.recurrent.cut(table, granted, length, conditioning)
            end = conditioning.chunk_end(start, start + count)
            count = budget.settle(granted, end - start)
        if found:  # Only with a span does a failure of the import fail the sample.
            plan.kv_imports.append(found)
            self.cached_tokens += take_import(sample, found)
        return start + count

    def _add_suspect(self, plan: StepPlan) -> None:
        """Plan a step for one sample alone, until it has passed the span that failed."""
        while self._suspects and not plan.spans:
            sample, end = self._suspects[0]
            is_due = sample.table.computed < end and sample in self._active
            if is_due and self._find_slot(sample) and self._make_room(sample, plan):
                budget = PrefillBudget(self.limits.prefill_tokens_per_step, lambda _: False)
                self._add_span(sample, plan, budget, set())
                self._reach = len(self._active)
            else:
                self._suspects.popleft()

    def _short_prompts_wait(self, most_tokens: int) -> bool:
        """Every waiting sample counts as short, since looking at each would cost too much."""
        running = self._active[: self.limits.max_running]
        begun = (1 < len(each) - each.table.computed <= most_tokens for each in running)
        return bool(self.waiting) or any(begun)

    def _withdraw(self, job: Job) -> None:
        """Take the job's samples from wherever they are. The active ones are searched last."""
        if not self.parked.remove(job) and self.waiting.remove_job(job) < len(job.samples):
            self._active = [sample for sample in self._active if sample.job is not job]
        self._short_of_pages = False

    def _cached_table(self, sample: Sample) -> PageTable:
        table = PageTable()
        self.kv.attach_prefix(table, sample.page_key, sample.prefix_limit(self.kv))
        return table

    def _release(self, job: Job, samples: Sequence[Sample]) -> None:
        if tables := [sample.table for sample in samples if sample.table.page_ids]:
            self.kv.release_forks(tables, len(job.request.prompt))

    def _free_parked_pages(self) -> bool:
        if not self.parked.with_pages:
            return False
        self.kv.release(self.parked.with_pages.popitem(last=False)[0].table)
        return True

    def _is_next(self, place: int) -> bool:
        """Whether the first waiting sample belongs at this place."""
        if not self.waiting or self._short_of_pages:
            return False
        return (
            place == len(self._active) or self.waiting.first.priority > self._active[place].priority
        )

    def _admit(self, place: int, pages_under_way: set[Hashable]) -> bool:
        """Make the first waiting sample active at this place, or return False if it must wait."""
        sample, kv = self.waiting.first, self.kv
        kv.attach_prefix(sample.table, sample.page_key, sample.prefix_limit(kv))
        wanted = kv.next_page(sample.table, sample.page_key, sample.reusable_tokens)
        # Another sample is computing that page. Waiting for it computes a shared prefix once.
        if wanted is not None and wanted in pages_under_way:
            kv.release(sample.table)
            return False
        while not (self._has_slot(sample) and kv.reserve(sample.table, len(sample), [])):
            if self._free_parked_pages():
                continue
            if place == len(self._active):
                self._short_of_pages = True
                kv.release(sample.table)
                return False
            self._preempt_last()
        if sample.job.cached_tokens is None:
            sample.job.note_admission()
            sample.job.cached_tokens = sample.table.computed
            sample.job.stored_tokens = 0 if kv.tree.watcher else None
            self.prompt_tokens += len(sample)
            self.cached_tokens += sample.table.computed
        self.waiting.remove(sample)
        self._active.insert(place, sample)
        return True

    def _has_slot(self, sample: Sample) -> bool:
        return not self.recurrent or self.recurrent.slots.can_write(sample.table.state_slot)

    def _find_slot(self, sample: Sample) -> bool:
        """Free a state slot for the sample, or return False if it must sit this step out.

        Only the first sample preempts its equals. So forks that outnumber the slots take turns,
        and keep their share of the prompt's state meanwhile.
        """
        while not self._has_slot(sample):
            if self._free_parked_pages():
                continue
            self._short_of_pages = True
            if sample is not self._active[0] and sample.priority <= self._active[-1].priority:
                return False
            self._preempt_last()
        return True

    def _make_room(self, sample: Sample, plan: StepPlan) -> bool:
        """Preempt from the back until this sample has its pages, or was itself preempted."""
        while not self.kv.reserve(sample.table, len(sample), plan.page_copies):
            if self._free_parked_pages():
                continue
            self._short_of_pages = True
            if self._preempt_last() is sample:
                return False
        return True

    def _preempt_last(self) -> Sample:
        last = self._active.pop()
        self.kv.release(last.table)
        self.waiting.add(last, 0, retracted=True)
        self.preemptions += 1
        last.preemptions += 1
        return last

    def _add_drafts(self, plan: StepPlan) -> None:
        """Add drafts in the room that is left. They preempt nobody, and a full step has none."""
        spare = self._drafting_step_tokens - sum(len(span.token_ids) for span in plan.spans)
        for sample, span in zip(self.planned, plan.spans, strict=True):
            if spare > 0 and sample.job.forked and span.end == len(sample):
                draft = sample.draft(min(spare, self.limits.draft_tokens), self.corpora)
                if draft and self.kv.reserve(sample.table, span.end + len(draft), plan.page_copies):
                    span.token_ids = (*span.token_ids, *draft)
                    span.picks += [sample.next_pick(draft[: n + 1]) for n in range(len(draft))]
                    spare -= len(draft)
