"""Follows each request from arrival to its last update. No thread, clock or tensor decides it."""

import logging
from collections.abc import Callable, Sequence

from sglang_scheduler.text import Tokenizer

from .applier import Applier, fault_of
from .corpus import Corpus
from .events import CacheChange, Cause, Event, Failure, Fault, Finish, Update
from .job import Job
from .load import Limits, Load, Suspension
from .planner import Planner
from .request import Claim, Request
from .runner import Capacity, Outcome, StepPlan

_log = logging.getLogger(__name__)


class Scheduler:
    """Turns requests into step plans, and a runner's outcomes into events.

    A step is `plan`, then the runner, then `apply`, and only `plan_ahead` and the methods that take
    events may come in between. Every request ends once: with a last update for each sample, or with
    a `Failure`, unless it is cancelled. Only the engine's thread touches the scheduler.
    """

    def __init__(
        self,
        capacity: Capacity,
        limits: Limits,
        tokenizer: Tokenizer | None,
        weights_digest: str = "",
    ) -> None:
        assert limits.max_length <= capacity.tokens
        self._tokenizer = tokenizer
        self._planner = Planner(capacity, limits)
        self.kv = self._planner.kv
        self._suspensions: frozenset[Suspension] = frozenset()
        self._digest = weights_digest
        self._jobs: dict[Request, Job] = {}
        self._events: list[Event] = []
        self._applier = Applier(self._planner, self._events)
        self._steps = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def can_step(self) -> bool:
        planner = self._planner
        has_work = planner.active or (planner.waiting and planner.open_places)
        return bool(has_work) and not self._suspensions

    @property
    def limits(self) -> Limits:
        return self._planner.limits

    def set_limits(self, limits: Limits) -> None:
        self._planner.limits = limits

    def admit(self, admits: bool) -> None:
        """Say whether waiting samples may start. Those that are running go on either way."""
        self._planner.admits = admits

    def suspend(self, reason: Suspension, *, retract: bool) -> None:
        """No step runs until every reason is lifted. Retracted samples give up their pages."""
        self._suspensions |= {reason}
        if retract:
            self._planner.retract_all()

    def resume(self, reason: Suspension) -> None:
        self._suspensions -= {reason}

    def name_weights(self, version: str) -> None:
        """Change the version's name alone. The weights are the same, so cached KV stays valid."""
        self._applier.version = version
        for job in self._jobs.values():
            for sample in job.samples.values():
                sample.quiet_until = 0

    def replace_weights(self, version: str, digest: str) -> None:
        """Note that the weights have changed, so that no KV from the old ones is shared again."""
        for job in self._jobs.values():
            # It may have taken a cached prefix, and still be waiting for its first span.
            if job.weight_version is None and job.samples[0].table.computed:
                self._applier.note_version(job)
        self.name_weights(version)
        self._digest = digest
        self.kv.begin_epoch()

    def add(self, request: Request) -> None:
        if request.claim is not None and request.claim in self._planner.claims:
            self.end_claim(request.claim)
        elif fault := self._queue_fault():
            self._events.append(Failure(request, *fault))
            return
        try:
            job = Job(request, self.limits.max_length, self._tokenizer)
            self._planner.add(job.samples[0])  # If this raises, the planner is unchanged.
        except Exception as error:
            _log.exception("a request could not be added")
            self._events.append(Failure(request, *fault_of(error, "adding the request")))
        else:
            self._jobs[request] = job
            if request.reports_arrival:
                self._events.append(Update(request, 0, None))

    def add_claim(self, claim: Claim) -> Fault | None:
        """Give a claim places ahead of its request, unless the request would be refused."""
        if (fault := self._queue_fault()) is None:
            self._planner.claims.keep(claim)
        return fault

    def end_claim(self, claim: Claim) -> None:
        self._planner.claims.end(claim)

    def abort(self, request: Request) -> bool:
        job = self._jobs.get(request)
        if job is None:
            return False
        for sample in job.all_samples():
            sample.finish = Finish("abort")
            self._applier.report(sample)
        self._drop(job)
        return True

    def cancel(self, request: Request) -> None:
        """End a request without an event, since its caller has left."""
        if job := self._jobs.get(request):
            self._drop(job)

    def park(self, request: Request, is_parked: bool) -> None:
        """Stop or resume computing a request whose reader has fallen behind."""
        if (job := self._jobs.get(request)) and job.forked:  # A job has no output before it forks.
            (self._planner.park if is_parked else self._planner.unpark)(job)

    def abort_all(self, where: Callable[[Request], bool] = lambda _: True) -> None:
        for request in list(filter(where, self._jobs)):
            self.abort(request)

    def set_corpora(self, corpora: Sequence[Corpus]) -> None:
        self._planner.corpora = corpora

    def reset(self) -> None:
        self.abort_all()
        self._planner.claims.end_all()
        self.flush_cache()

    def flush_cache(self) -> bool:
        """Empty the prefix cache, or return False if a request could still be using it."""
        may_flush = self.idle or (bool(self._suspensions) and not self.kv.used_pages)
        if may_flush:
            self.kv.flush()
        return may_flush

    def take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def take_cache_changes(self) -> list[CacheChange]:
        return self.kv.tree.take_changes()

    def cached_blocks(self) -> set[int]:
        return self.kv.tree.block_hashes()

    def load(self) -> Load:
        planner, applier = self._planner, self._applier
        placed = len(planner.active) + planner.claims.places
        running = min(placed, self.limits.max_running)
        parked = planner.parked.sample_count - planner.claims.parked_samples
        return Load(
            limits=self.limits,
            suspensions=self._suspensions,
            weight_version=applier.version,
            weights_epoch=self.kv.epoch,
            weights_digest=self._digest,
            cached_pages=len(self.kv.tree),
            running=running,
            waiting=len(planner.waiting) + placed - running + parked,
            claimed=planner.claims.places,
            parked=parked,
            retracted=planner.waiting.retracted,
            waiting_tokens=planner.waiting.uncached_tokens,
            used_tokens=self.kv.used_pages * self.kv.page_size,
            steps=self._steps,
            prompt_tokens=planner.prompt_tokens,
            cached_tokens=planner.cached_tokens,
            computed_tokens=applier.computed,
            generated_tokens=applier.generated,
            preemptions=planner.preemptions,
            verifications=applier.verifications,
            drafted_tokens=applier.drafted,
            accepted_tokens=applier.accepted,
        )

    def check_pages(self) -> None:
        self._planner.check_pages()

    def plan(self) -> StepPlan:
        self._steps += 1
        plan = self._planner.plan()
        if self.kv.tree.watcher:
            self.kv.tree.watcher.before_step()
        return plan

    def plan_ahead(self) -> None:
        """While the runner computes a plan, make the next one's draws, which need no outcome."""
        for sample in self._planner.step.samples:
            if sample.draws is not None and sample.job.forked:
                sample.draws[len(sample.output) + 1]  # Reading a draw makes it.

    def apply(self, plan: StepPlan, outcomes: list[Outcome]) -> None:
        for job, fault in self._applier.apply(self._planner.end_step(plan), outcomes).items():
            self._fail(job, fault)
        self._retire_finished()

    def recompute(self, plan: StepPlan) -> None:
        """Take the place of `apply` for a step that failed and cannot be run again."""
        self._planner.recompute_apart(self._planner.end_step(plan))

    def _retire_finished(self) -> None:
        for sample in self._planner.retire_finished():
            del sample.job.samples[sample.index]
            if not sample.job.samples:
                del self._jobs[sample.job.request]
                self._planner.claims.keep(sample.job.request.claim)

    def _queue_fault(self) -> Fault | None:
        if not self._planner.queue_is_full:
            return None
        most = self.limits.max_queued
        return Fault(Cause.QUEUE_FULL, f"the queue is full: at most {most} requests may wait")

    def _fail(self, job: Job, fault: Fault) -> None:
        self._events.append(Failure(job.request, *fault))
        self._drop(job)

    def _drop(self, job: Job) -> None:
        self._planner.remove(job)
        job.samples.clear()
        del self._jobs[job.request]
