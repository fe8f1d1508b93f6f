"""Moves a sample on by what the runner computed for its span."""

from .events import Event, Fault, Finish, Started, Token, UsedVersion
from .job import Sample
from .planner import Planner
from .runner import Outcome, Span


class Applier:
    """Takes a span's tokens, verifies its draft, caches its pages and forks after a prompt.

    It adds what callers must hear to `events`, and keeps the totals, on the engine's thread.
    """

    def __init__(self, planner: Planner, events: list[Event]) -> None:
        self._planner, self._kv, self._events = planner, planner.kv, events
        self.version = "default"  # Steps now run under this weight version.
        self.computed = self.generated = 0
        self.verifications = self.drafted = self.accepted = 0

    def apply(self, sample: Sample, span: Span, outcome: Outcome) -> Fault | None:
        job = sample.job
        if job.weight_version != self.version:
            job.weight_version = self.version
            self._events.append(UsedVersion(job.request, self.version))
        is_single = span.decodes and len(span.token_ids) == 1 and span.state_slot is None
        owes_more = outcome.vectors is not None or outcome.experts
        if is_single and not owes_more and isinstance(only := outcome.tokens[0], Token):
            return self._apply_one_token(sample, only)
        tokens = [token for token in outcome.tokens if isinstance(token, Token)]
        if len(tokens) < len(outcome.tokens):
            return next(fault for fault in outcome.tokens if isinstance(fault, Fault))
        self.computed += len(span.token_ids)
        accepted = self._verify(sample, span, tokens)
        self._kv.publish(sample.table, sample.page_key)
        if recurrent := self._planner.recurrent:
            recurrent.snapshot(sample.table, is_output=span.end > len(job.request.prompt))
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
            if owner.finish is None:  # An accepted draft may have ended it.
                if fault := owner.append(token):
                    return fault
                self.generated += job.token_limit > 0
            self.report(owner)
        return None

    def _apply_one_token(self, sample: Sample, token: Token) -> Fault | None:
        """Take the outcome of a decode span that has nothing but its token, as most have."""
        table = sample.table
        table.computed += 1
        self.computed += 1
        if not table.computed % self._kv.page_size:
            self._kv.publish(table, sample.page_key)
        if fault := sample.append(token):
            return fault
        self.generated += 1
        self.report(sample)
        return None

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
