"""Decides which samples get pages, and which of their tokens each step computes."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from .cache.pages import KvPages
from .corpus import Corpus
from .job import Job, Sample
from .load import Limits
from .prefill_budget import PrefillBudget
from .runner import Capacity, KvImport, StepPlan
from .waiting import WaitingLine


class Planner:
    """Admits, preempts and parks samples, and builds each step's plan, on the engine's thread.

    A sample is waiting, active or parked, and only this class moves it. A job is parked as a
    whole. Until a job forks, its sample 0 stands for all its samples.
    """

    def __init__(self, capacity: Capacity, limits: Limits) -> None:
        self.limits = limits
        self._whole_prompts, self._token_bytes = capacity.whole_prompts, capacity.token_bytes
        self._drafting_step_tokens = max(capacity.cheap_step_tokens, limits.draft_tokens + 1)
        caches = limits.cache_prefixes and not capacity.whole_prompts
        self.kv = KvPages(capacity.page_count, capacity.page_size, cache_prefixes=caches)
        self.waiting = WaitingLine()
        self.corpora: Sequence[Corpus] = ()
        # Active samples have pages, and are ordered by priority and then oldest first. Forks and
        # higher priorities can push the list past max_running. The samples beyond that keep their
        # pages and wait their turn.
        self._active: list[Sample] = []
        self._reach = 0  # The last step can have ended only this many of the first active samples.
        # A parked job's reader is behind. Its samples keep their pages until others need them.
        self._parked: set[Job] = set()
        self._parked_with_pages: OrderedDict[Sample, None] = OrderedDict()
        self.parked_samples = 0
        self.planned: list[Sample] = []  # Span i of the last plan belongs to sample i.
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
        return unstarted + len(self._parked) >= self.limits.max_queued + free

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
            tables = self.kv.fork(first.table, len(siblings))
            for sibling, table in zip(siblings, tables, strict=True):
                sibling.follow(first, table)
            self._reach += len(siblings)
            place = self._active.index(first) + 1
            self._active[place:place] = siblings
        return samples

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
        self._parked.add(job)
        self.parked_samples += len(job.samples)
        self._parked_with_pages |= {s: None for s in job.samples.values() if s.table.page_ids}

    def unpark(self, job: Job) -> None:
        if not self._leave_parking(job):
            return
        for sample in job.samples.values():
            if sample.table.page_ids:
                bisect.insort(self._active, sample, key=lambda each: -each.priority)
            else:
                self.waiting.add(sample, 0, retracted=True)

    def check_pages(self) -> None:
        self.kv.check([sample.table for sample in (*self._active, *self._parked_with_pages)])

    def retract_all(self) -> None:
        while self._free_parked_pages():
            pass
        while self._active:
            self._preempt_last()

    def plan(self) -> StepPlan:
        """Within a priority, running samples come first, then as many waiting ones as fit."""
        plan = StepPlan([], [])
        self.planned, self._reach = [], self.limits.max_running
        self._add_spans(plan, throttles=True)
        if not plan.spans:
            self._add_spans(plan, throttles=False)
        if self.limits.draft_tokens:
            self._add_drafts(plan)
        return plan

    def _add_spans(self, plan: StepPlan, *, throttles: bool) -> None:
        """Fill the plan. With `throttles`, a sample with a slow grammar sits this step out."""
        self._short_of_pages = False
        budget = PrefillBudget(self.limits.prefill_tokens_per_step, self._short_prompts_wait)
        pages_under_way: set[Hashable] = set()
        admitting = self.admits
        for place in range(self.limits.max_running):
            if admitting and budget.left and self._is_next(place):
                admitting = self._admit(place, pages_under_way)
            if place == len(self._active) or not self._make_room(self._active[place], plan):
                break
            sample, found = self._active[place], None
            if not sample.job.forked:
                found = self._importable(sample)
            elif throttles and sample.is_throttled:
                continue
            start, end = found.positions.stop if found else sample.table.computed, len(sample)
            count = end - start
            if count > 1:  # Decoding is never made to wait for prefill's budget.
                count = budget.take_whole(count) if self._whole_prompts else budget.take(count)
                pages_under_way.add(self.kv.next_page(sample.table, sample.page_key, end))
            if count:
                if found:  # Only with a span does a failure of the import fail the sample.
                    self._import_kv(sample, found, plan)
                plan.spans.append(sample.span(start, start + count))
                self.planned.append(sample)

    def _short_prompts_wait(self, most_tokens: int) -> bool:
        """Every waiting sample counts as short, since looking at each would cost too much."""
        running = self._active[: self.limits.max_running]
        begun = (1 < len(each) - each.table.computed <= most_tokens for each in running)
        return bool(self.waiting) or any(begun)

    def _withdraw(self, job: Job) -> None:
        """Take the job's samples from wherever they are. The active ones are searched last."""
        if not self._leave_parking(job) and self.waiting.remove_job(job) < len(job.samples):
            self._active = [sample for sample in self._active if sample.job is not job]
        self._short_of_pages = False

    def _leave_parking(self, job: Job) -> bool:
        if job not in self._parked:
            return False
        self._parked.remove(job)
        self.parked_samples -= len(job.samples)
        for sample in job.samples.values():
            self._parked_with_pages.pop(sample, None)
        return True

    def _release(self, job: Job, samples: Sequence[Sample]) -> None:
        if tables := [sample.table for sample in samples if sample.table.page_ids]:
            self.kv.release_forks(tables, len(job.request.prompt))

    def _free_parked_pages(self) -> bool:
        if not self._parked_with_pages:
            return False
        self.kv.release(self._parked_with_pages.popitem(last=False)[0].table)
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
        kv.attach_prefix(sample.table, sample.page_key, sample.reusable_tokens)
        wanted = kv.next_page(sample.table, sample.page_key, sample.reusable_tokens)
        # Another sample is computing that page. Waiting for it computes a shared prefix once.
        if wanted is not None and wanted in pages_under_way:
            kv.release(sample.table)
            return False
        while not kv.reserve(sample.table, len(sample), []):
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

    def _importable(self, sample: Sample) -> KvImport | None:
        """Find the KV that came with the request and continues what the sample has."""
        imported, table, size = sample.job.request.imported_kv, sample.table, self._token_bytes
        if imported is None or not imported.weights_epoch == table.epoch == self.kv.epoch:
            return None
        if imported.cached_tokens is not None:
            sample.job.cached_tokens = imported.cached_tokens
        start, first = table.computed, imported.start
        end = min(sample.reusable_tokens, first + len(imported.data) // size)
        if not first <= start < end:
            return None
        data = memoryview(imported.data)[(start - first) * size : (end - first) * size]
        return KvImport(table.page_ids, range(start, end), data)

    def _import_kv(self, sample: Sample, found: KvImport, plan: StepPlan) -> None:
        job, positions = sample.job, found.positions
        plan.kv_imports.append(found)
        sample.table.computed = positions.stop
        is_stored = job.request.imported_kv and job.request.imported_kv.cached_tokens is None
        if is_stored and not job.stored_tokens:  # After a preemption, no position counts again.
            counted = job.cached_tokens or 0
            job.stored_tokens = max(positions.stop - max(positions.start, counted), 0)
            job.cached_tokens = counted + job.stored_tokens
            self.cached_tokens += job.stored_tokens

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
