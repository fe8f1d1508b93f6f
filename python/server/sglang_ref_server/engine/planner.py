"""Decides which samples get pages, and which of them each step computes."""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence

from .cache.pages import PageTable
from .cache.recurrent import pages_for
from .claims import Claims
from .corpus import Corpus
from .job import Job, Sample
from .load import Limits
from .parking import ParkedJobs
from .prefill_budget import PrefillBudget
from .runner import Capacity, StepPlan
from .step import Step
from .waiting import WaitingLine


class Planner:
    """Admits, preempts and parks samples, and picks each step's samples, on the engine's thread.

    A sample is waiting, active or parked, and only this class moves it. A job is parked as a
    whole. Until a job forks, its sample 0 stands for all its samples.
    """

    def __init__(self, capacity: Capacity, limits: Limits) -> None:
        self.limits = limits
        self._capacity, self._can = capacity, capacity.abilities
        self.kv = pages_for(capacity, cache_prefixes=limits.cache_prefixes)
        self.waiting = WaitingLine()
        self.corpora: Sequence[Corpus] = ()
        # Active samples have pages, and are ordered by priority and then oldest first. Forks and
        # higher priorities can push the list past max_running. The samples beyond that keep their
        # pages and wait their turn.
        self._active: list[Sample] = []
        self._reach = 0  # The last step can have ended only this many of the first active samples.
        self.parked = ParkedJobs()
        self.claims = Claims()
        self.step = Step(self.kv, capacity)  # This step is being planned or computed.
        # These samples shared a step that failed, each with a span that ended at this position.
        self._suspects: deque[tuple[Sample, int]] = deque()
        self.prompt_tokens = self.cached_tokens = self.preemptions = 0
        self._short_of_pages = False
        self.admits = True  # If unset, the waiting samples stay where they are.

    @property
    def active(self) -> Sequence[Sample]:
        return self._active

    @property
    def open_places(self) -> int:
        """A waiting sample may start in this many of the first places."""
        return max(self.limits.max_running - self.claims.places, 0) if self.admits else 0

    @property
    def queue_is_full(self) -> bool:
        # A burst that is about to run is not a queue.
        free = 0 if self._short_of_pages else max(self.limits.max_running - len(self._active), 0)
        unstarted = len(self.waiting) - self.waiting.retracted  # Each stands for a whole request.
        parked = len(self.parked) - self.claims.parked_jobs
        return unstarted + parked + self.claims.places >= self.limits.max_queued + free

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

    def end_step(self, plan: StepPlan) -> Step:
        """Let go of the step that has run, which may hold large imports, and return it."""
        step, self.step = self.step, Step(self.kv, self._capacity)
        assert step.plan is plan
        return step

    def recompute_apart(self, failed: Step) -> None:
        """Forget what a failed step may have changed, and have its samples catch up one by one."""
        spans = zip(failed.samples, failed.plan.spans, strict=True)
        for sample, span in sorted(spans, key=lambda pair: -pair[0].priority):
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
        self.claims.keep(job.request.claim, parked_samples=len(job.samples))

    def unpark(self, job: Job) -> None:
        if not self._leave_parking(job):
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
        step, self._reach = self.step, self.limits.max_running
        assert step.is_empty, "the last step has not ended"
        if self._suspects:
            self._add_suspect()
        if step.is_empty:
            self._add_samples(throttles=True)
        if step.is_empty:
            self._add_samples(throttles=False)
        if self.limits.draft_tokens and self._can.rolls_back:
            step.add_drafts(self.limits.draft_tokens, self.corpora)
        self.cached_tokens += step.imported_tokens
        return step.complete()

    def _add_samples(self, *, throttles: bool) -> None:
        """Fill the step. With `throttles`, a sample with a slow grammar sits it out."""
        step, active = self.step, self._active
        self._short_of_pages = False
        budget = PrefillBudget(self.limits.prefill_tokens_per_step, self._short_prompts_wait)
        step.pages_under_way.clear()
        admitting, open_places = bool(self.waiting), self.open_places
        for place in range(self.limits.max_running):
            if admitting and place < open_places and budget.left and self._is_next(place):
                admitting = self._admit(place)
            if place == len(active):
                break
            sample = active[place]
            if sample.table.computed < sample.table.steady_until:
                step.steady.append(sample)
            elif throttles and sample.job.forked and sample.is_throttled:
                continue
            elif self._find_slot(sample):
                if not self._make_room(sample):
                    break
                step.add(sample, budget)

    def _add_suspect(self) -> None:
        """Plan a step for one sample alone, until it has passed the span that failed."""
        while self._suspects and self.step.is_empty:
            sample, end = self._suspects[0]
            is_due = sample.table.computed < end and sample in self._active
            if is_due and self._find_slot(sample) and self._make_room(sample):
                budget = PrefillBudget(self.limits.prefill_tokens_per_step, lambda _: False)
                self.step.add(sample, budget)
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
        if not self._leave_parking(job) and self.waiting.remove_job(job) < len(job.samples):
            self._active = [sample for sample in self._active if sample.job is not job]
        self._short_of_pages = False

    def _leave_parking(self, job: Job) -> bool:
        self.claims.free(job.request.claim)
        return self.parked.remove(job)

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

    def _admit(self, place: int) -> bool:
        """Make the first waiting sample active at this place, or return False if it must wait."""
        sample, kv = self.waiting.first, self.kv
        kv.attach_prefix(sample.table, sample.page_key, sample.prefix_limit(kv))
        wanted = kv.next_page(sample.table, sample.page_key, sample.reusable_tokens)
        # Another sample is computing that page. Waiting for it computes a shared prefix once.
        if wanted is not None and wanted in self.step.pages_under_way:
            kv.release(sample.table)
            return False
        while not (kv.has_slot(sample.table) and kv.reserve(sample.table, len(sample), [])):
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

    def _find_slot(self, sample: Sample) -> bool:
        """Free a state slot for the sample, or return False if it must sit this step out.

        Only the first sample preempts its equals. So forks that outnumber the slots take turns,
        and keep their share of the prompt's state meanwhile.
        """
        while not self.kv.has_slot(sample.table):
            if self._free_parked_pages():
                continue
            self._short_of_pages = True
            if sample is not self._active[0] and sample.priority <= self._active[-1].priority:
                return False
            self._preempt_last()
        return True

    def _make_room(self, sample: Sample) -> bool:
        """Preempt from the back until this sample has its pages, or was itself preempted."""
        while not self.kv.reserve(sample.table, len(sample), self.step.plan.page_copies):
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
        last.quiet_until = 0
        return last
