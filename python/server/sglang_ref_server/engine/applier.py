"""Moves a step's samples on by what the runner computed for them."""

import logging
from collections.abc import Sequence

from .events import Cause, Decoded, Event, Fault, Finish, Started, Token, UsedVersion
from .job import Job, Sample
from .planner import Planner
from .runner import Outcome, Span
from .step import Step

_log = logging.getLogger(__name__)


class Applier:
    """Takes a step's tokens, verifies its drafts, caches its pages and forks after a prompt.

    It adds what callers must hear to `events`, and keeps the totals, on the engine's thread.
    """

    def __init__(self, planner: Planner, events: list[Event]) -> None:
        self._planner, self._kv, self._events = planner, planner.kv, events
        self.version = "default"  # Steps now run under this weight version.
        self.computed = self.generated = 0
        self.verifications = self.drafted = self.accepted = 0

    def apply(self, step: Step, outcomes: Sequence[Outcome]) -> dict[Job, Fault]:
        """Return the jobs that have failed."""
        rows, faults = len(step.steady), {}
        for sample, token in self._apply_batch(step.steady, outcomes[:rows]):
            try:
                self.note_version(sample.job)
                fault = token if isinstance(token, Fault) else self._take(sample, token)
            except Exception as error:
                fault = _could_not_take(error)
            if fault:
                faults[sample.job] = fault
        for sample, span, outcome in zip(
            step.others, step.plan.others, outcomes[rows:], strict=True
        ):
            try:
                self.note_version(sample.job)
                fault = self._apply_span(sample, span, outcome)
            except Exception as error:
                fault = _could_not_take(error)
            if fault:
                faults[sample.job] = fault
        return faults

    def _apply_batch(
        self, samples: Sequence[Sample], outcomes: Sequence[Outcome]
    ) -> list[tuple[Sample, Token | Fault]]:
        """Take the quiet tokens, and return the rest. This loop runs for nearly every token."""
        page_size, failed, streamed, token_ids = self._kv.page_size, 0, [], []
        rest: list[tuple[Sample, Token | Fault]] = []
        for sample, outcome in zip(samples, outcomes, strict=True):
            token, table = outcome.tokens[0], sample.table
            if not isinstance(token, Token):
                rest.append((sample, token))
                failed += 1
                continue
            table.computed = computed = table.computed + 1
            if not computed % page_size:
                try:
                    self._cache(sample, is_output=True)
                except Exception as error:
                    rest.append((sample, _could_not_take(error)))
                    continue
            token_id = token.token_id
            if computed >= sample.quiet_until or token_id in sample.stop_ids:
                rest.append((sample, token))
                continue
            sample.output.append(token_id)
            if sample.streams_ids:
                streamed.append(sample)
                token_ids.append(token_id)
            else:
                sample.unreported.append(token)
        self.computed += len(samples) - failed
        self.generated += len(samples) - len(rest)
        if streamed:
            requests = [each.request for each in streamed]
            self._events.append(Decoded(requests, [each.index for each in streamed], token_ids))
        return rest

    def _apply_span(self, sample: Sample, span: Span, outcome: Outcome) -> Fault | None:
        job = sample.job
        tokens = [token for token in outcome.tokens if isinstance(token, Token)]
        if len(tokens) < len(outcome.tokens):
            return next(fault for fault in outcome.tokens if isinstance(fault, Fault))
        self.computed += len(span.token_ids)
        accepted = self._verify(sample, span, tokens)
        self._cache(sample, is_output=span.end > len(job.request.prompt))
        if outcome.vectors is not None:
            sample.add_vectors(outcome.vectors, span.end)
        if sample.experts and outcome.experts:
            sample.experts.add(outcome.experts, span.end, sample.table.computed)
        drawing = [sample]
        if job.forked:
            tokens = tokens[accepted:]
        else:
            scored = sum(pick.position < len(job.request.prompt) - 1 for pick in span.picks)
            job.prompt_scores += tokens[:scored]
            tokens = tokens[scored:]
            if span.end == len(sample):
                drawing = self._fork(sample, outcome.kv)
        if job.forked and not job.request.generates:
            sample.finish = Finish("stop")
            self.report(sample)
        for owner, token in zip(drawing, tokens, strict=False):
            if fault := self._take(owner, token):
                return fault
        return None

    def _take(self, sample: Sample, token: Token) -> Fault | None:
        if sample.finish is None:  # An accepted draft may have ended it.
            if fault := sample.append(token):
                return fault
            self.generated += sample.job.token_limit > 0
        self.report(sample)
        sample.quiet_until = sample.next_notable_position()
        return None

    def note_version(self, job: Job) -> None:
        if job.weight_version != self.version:
            job.weight_version = self.version
            self._events.append(UsedVersion(job.request, self.version))

    def _cache(self, sample: Sample, *, is_output: bool) -> None:
        self._kv.publish(sample.table, sample.page_key)
        self._kv.snapshot(sample.table, is_output=is_output)

    def _verify(self, sample: Sample, span: Span, tokens: list[Token]) -> int:
        """Keep the KV of the span up to its first wrong draft token, and count the right ones."""
        draft = span.token_ids[len(sample) - span.start :]
        accepted = sample.verify(draft, tokens) if draft else 0
        self.verifications += bool(draft)
        self.drafted += len(draft)
        self.accepted += accepted
        self.generated += accepted
        sample.table.computed = span.end - len(draft) + accepted
        if draft:
            self._kv.trim(sample.table)
        return accepted

    def _fork(self, first: Sample, kv: bytes) -> list[Sample]:
        samples = self._planner.fork(first)
        first.job.forked = True
        first.job.note_prefill()
        cached_tokens, epoch = first.job.cached_tokens or 0, first.table.epoch or 0
        self._events.append(Started(first.job.request, cached_tokens, kv, epoch))
        return samples

    def report(self, sample: Sample) -> None:
        if update := sample.due_update():
            self._events.append(update)


def _could_not_take(error: Exception) -> Fault:
    """A sample's decoder and its constraint run when it takes a token, and either may raise."""
    _log.exception("a request could not take its token")
    return fault_of(error, "taking a token")


def fault_of(error: Exception, doing: str) -> Fault:
    if isinstance(error, MemoryError):
        return Fault(Cause.NO_MEMORY, f"the server ran out of memory while {doing}")
    return Fault(Cause.INTERNAL, f"{doing} failed with {type(error).__name__}")
