"""Decides what each step computes, and applies what comes back. No threads, clocks or tensors."""

from collections.abc import Hashable
from dataclasses import dataclass

from sglang_scheduler.text import Tokenizer

from .events import Cause, Event, Failure, Finish, Token
from .job import Job, Sample
from .kv import KvPages
from .request import Request
from .runner import Capacity, Span, StepPlan, StepResult
from .waiting import WaitingLine


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    max_length: int  # Prompt plus output. At most the pool, so that one sample always fits.
    max_running: int
    max_queued: int
    prefill_tokens_per_step: int
    cache_prefixes: bool = True
    draft_tokens: int = 0  # Per sample and step.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The scheduler's state between two steps, and its totals since it started."""

    running: int
    waiting: int
    retracted: int  # Waiting again after a preemption.
    waiting_tokens: int
    used_tokens: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    verifications: int
    drafted_tokens: int
    accepted_tokens: int


class Scheduler:
    """Each step is `plan`, the runner, then `apply` or `fail_step`; `take_events` reports."""

    def __init__(self, capacity: Capacity, limits: Limits, tokenizer: Tokenizer | None) -> None:
        assert limits.max_length <= capacity.tokens
        self._limits = limits
        self._tokenizer = tokenizer
        self._drafting_step_tokens = max(capacity.cheap_step_tokens, limits.draft_tokens + 1)
        self._kv = KvPages(
            capacity.page_count, capacity.page_size, cache_prefixes=limits.cache_prefixes
        )
        self._jobs: dict[Request, Job] = {}
        self._waiting = WaitingLine()
        # Samples that hold pages, oldest first. Forks can push it past max_running;
        # those beyond keep their share of the prompt and wait their turn.
        self._active: list[Sample] = []
        self._planned: list[Sample] = []
        self._short_of_pages = False
        self._events: list[Event] = []
        self._prompt_tokens = self._cached_tokens = self._generated = self._preemptions = 0
        self._verifications = self._drafted = self._accepted = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    def add(self, request: Request) -> None:
        limits = self._limits
        # A burst that is about to run is not a queue.
        places = 0 if self._short_of_pages else max(limits.max_running - len(self._active), 0)
        if len(self._waiting) - self._waiting.retracted >= limits.max_queued + places:
            message = f"the queue is full: at most {limits.max_queued} requests may wait"
            self._events.append(Failure(request, Cause.QUEUE_FULL, message))
            return
        job = self._jobs[request] = Job(request, limits.max_length, self._tokenizer)
        first = job.samples[0]
        cached = self._kv.cached_length(first.tokens, first.reusable_tokens)
        self._waiting.add(first, cached, retracted=False)

    def abort(self, request: Request) -> bool:
        job = self._jobs.get(request)
        if job is None:
            return False
        for sample in job.samples.values():
            sample.finish = Finish("abort")
            self._report(sample)
        self._drop(job)
        return True

    def abort_all(self) -> None:
        for request in list(self._jobs):
            self.abort(request)

    def flush_cache(self) -> bool:
        if self.idle:
            self._kv.flush()
        return self.idle

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def load(self) -> Load:
        running = min(len(self._active), self._limits.max_running)
        return Load(
            running=running,
            waiting=len(self._waiting) + len(self._active) - running,
            retracted=self._waiting.retracted,
            waiting_tokens=self._waiting.uncached_tokens,
            used_tokens=self._kv.used_pages * self._kv.page_size,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated,
            preemptions=self._preemptions,
            verifications=self._verifications,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )

    def check_pages(self) -> None:
        self._kv.check([sample.table for sample in self._active])

    def plan(self) -> StepPlan:
        """Running samples come first, oldest first, then as many waiting ones as fit."""
        plan = StepPlan([], [])
        self._planned = []
        self._short_of_pages = False
        budget = self._limits.prefill_tokens_per_step
        pages_under_way: set[Hashable] = set()
        for place in range(self._limits.max_running):
            if place == len(self._active) and not (budget and self._admit(pages_under_way)):
                break
            sample = self._active[place]
            if not self._make_room(sample, plan):
                break
            start = sample.table.computed
            count = len(sample) - start
            if count > 1:  # Decoding is never made to wait for prefill's budget.
                count = min(count, budget)
                budget -= count
                pages_under_way.add(self._kv.next_page(sample.table, sample.tokens, len(sample)))
            if count:
                plan.spans.append(_span(sample, start, start + count))
                self._planned.append(sample)
        if self._limits.draft_tokens:
            self._add_drafts(plan)
        return plan

    def apply(self, plan: StepPlan, result: StepResult) -> None:
        broken: set[Job] = set()
        active = list(self._active)
        self._active = []
        outcomes = dict(zip(self._planned, zip(plan.spans, result, strict=True), strict=True))
        for sample in active:
            self._active.append(sample)
            if sample in outcomes:
                span, picked = outcomes[sample]
                tokens = [token for token in picked if token is not None]
                if len(tokens) < len(picked):
                    broken.add(sample.job)
                else:
                    self._advance(sample, span, tokens)
        self._retire_finished()
        for job in broken:
            self._fail(job, "the model's logits were not finite")

    def fail_step(self, message: str) -> None:
        """End the requests of a step that the runner could not compute."""
        for job in dict.fromkeys(sample.job for sample in self._planned):
            self._fail(job, message)

    def _admit(self, pages_under_way: set[Hashable]) -> bool:
        if not self._waiting or self._short_of_pages:
            return False
        sample, kv = self._waiting.first, self._kv
        kv.attach_prefix(sample.table, sample.tokens, sample.reusable_tokens)
        wanted = kv.next_page(sample.table, sample.tokens, sample.reusable_tokens)
        # One step from now that page is cached, so a shared prefix is computed once.
        worth_waiting = wanted is not None and wanted in pages_under_way
        self._short_of_pages = not worth_waiting and not kv.reserve(sample.table, len(sample), [])
        if worth_waiting or self._short_of_pages:
            kv.release(sample.table)
            return False
        if sample.job.cached_tokens is None:
            sample.job.cached_tokens = sample.table.computed
            self._prompt_tokens += len(sample)
            self._cached_tokens += sample.table.computed
        self._waiting.remove(sample)
        self._active.append(sample)
        return True

    def _make_room(self, sample: Sample, plan: StepPlan) -> bool:
        """Preempt the youngest samples until this one has its pages, or was itself preempted."""
        while not self._kv.reserve(sample.table, len(sample), plan.page_copies):
            youngest = self._active.pop()
            self._kv.release(youngest.table)
            self._waiting.add(youngest, 0, retracted=True)
            self._preemptions += 1
            self._short_of_pages = True
            if youngest is sample:
                return False
        return True

    def _add_drafts(self, plan: StepPlan) -> None:
        """Drafts get only what is left over: they preempt nobody, and a full step has none."""
        spare = self._drafting_step_tokens - sum(len(span.token_ids) for span in plan.spans)
        for sample, span in zip(self._planned, plan.spans, strict=True):
            if spare > 0 and sample.job.forked and span.end == len(sample):
                draft = sample.draft(min(spare, self._limits.draft_tokens))
                if draft and self._kv.reserve(
                    sample.table, span.end + len(draft), plan.page_copies
                ):
                    span.token_ids = (*span.token_ids, *draft)
                    span.picks += [sample.next_pick(draft[: n + 1]) for n in range(len(draft))]
                    spare -= len(draft)

    def _advance(self, sample: Sample, span: Span, tokens: list[Token]) -> None:
        job = sample.job
        draft = span.token_ids[len(sample) - span.start :]
        accepted = sample.verify(draft, tokens) if draft else 0
        self._verifications += bool(draft)
        self._drafted += len(draft)
        self._accepted += accepted
        self._generated += accepted
        sample.table.computed = span.end - len(draft) + accepted
        self._kv.publish(sample.table, sample.tokens)
        drawing = [sample]
        if job.forked:
            tokens = tokens[accepted:]
        else:
            scored = sum(pick.given is not None for pick in span.picks)
            job.prompt_scores += tokens[:scored]
            tokens = tokens[scored:]
            if tokens:
                job.forked = True
                drawing = list(job.samples.values())
                for sibling in drawing[1:]:
                    sibling.table = self._kv.fork(sample.table)
                    self._active.append(sibling)
        for owner, token in zip(drawing, tokens, strict=False):
            if owner.finish is None:  # An accepted draft may have ended it.
                owner.append(token)
                self._generated += job.token_limit > 0
            self._report(owner)

    def _report(self, sample: Sample) -> None:
        if update := sample.due_update():
            self._events.append(update)

    def _retire_finished(self) -> None:
        for sample in self._active:
            if sample.finish is not None:
                self._kv.release(sample.table)
                del sample.job.samples[sample.index]
                if not sample.job.samples:
                    del self._jobs[sample.job.request]
        self._active = [sample for sample in self._active if sample.finish is None]

    def _fail(self, job: Job, message: str) -> None:
        self._events.append(Failure(job.request, Cause.INTERNAL, message))
        self._drop(job)

    def _drop(self, job: Job) -> None:
        for sample in job.samples.values():
            self._kv.release(sample.table)
        self._active = [sample for sample in self._active if sample.job is not job]
        self._waiting.remove_job(job)
        self._short_of_pages = False
        job.samples.clear()
        del self._jobs[job.request]


def _span(sample: Sample, start: int, end: int) -> Span:
    job = sample.job
    picks = [] if job.forked else job.score_picks(end)
    if end == len(sample):
        drawing = [sample] if job.forked else job.samples.values()
        picks += [owner.next_pick() for owner in drawing]
    return Span(sample.tokens(start, end), start, sample.table.page_ids, picks)
