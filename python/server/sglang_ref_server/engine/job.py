"""The progress of one request and of each of its samples."""

import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from sglang_scheduler.text import Tokenizer

from .cache.pages import KvPages, PageTable
from .conditioning import PageKey
from .constraint_state import ConstraintState
from .corpus import Corpus
from .drafts import Drafter
from .events import Cause, Fault, Finish, Timing, Token, Update, VersionStart
from .picker import Picker
from .request import Logprobs, Request, Sampling
from .routed_experts import ExpertRows
from .runner import Pick, Span
from .stops import StopRules

_UNALTERED = Sampling()


class Job:
    """One request's progress in the engine, on the engine's thread.

    Sample 0 computes the prompt alone, and the others then fork from it. `samples` has only the
    samples that have not ended. The others join it as late as they can, so a request that waits
    costs no more for its n.
    """

    def __init__(self, request: Request, max_length: int, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.token_limit = request.token_limit(max_length)
        self.cached_tokens: int | None = None
        self.stored_tokens: int | None = None
        self.forked = False
        self.queued_at = self.admitted_at = time.monotonic()
        self.timing: Timing | None = None
        self.weight_version: str | None = None  # The job's last step ran under this version.
        self._tokenizer = tokenizer
        self.samples = {0: Sample(self, 0, tokenizer)}
        self.prompt_scores: list[Token] = []
        self._score_from = len(request.prompt)
        if request.score_prompt_from is not None:
            self._score_from = request.score_prompt_from
        self._score_logprobs = Logprobs(
            top=request.prompt_top, token_ids=request.prompt_token_ids, ranks=request.prompt_ranks
        )

    def all_samples(self) -> list["Sample"]:
        """Return the samples that have not ended, with those that have yet to fork."""
        if not self.forked:
            for index in range(len(self.samples), self.request.n):
                self.samples[index] = Sample(self, index, self._tokenizer)
        return list(self.samples.values())

    def note_admission(self) -> None:
        self.admitted_at = time.monotonic()

    def note_prefill(self) -> None:
        self.timing = Timing(self.queued_at, self.admitted_at, time.monotonic())

    @cached_property
    def final_scores(self) -> tuple[Token, ...]:
        """The scores of a prompt that is computed. Every sample reports this one copy."""
        return tuple(self.prompt_scores)

    @cached_property
    def penalised_prompt(self) -> Mapping[int, int] | None:
        """The prompt's tokens, each with a count of 0, if the repetition penalty sees them."""
        sampling = self.request.sampling
        is_seen = sampling.penalises_prompt and sampling.repetition_penalty != 1
        return dict.fromkeys(self.request.prompt, 0) if is_seen else None

    @cached_property
    def greedy_sampling(self) -> Sampling:
        return replace(self.request.sampling, temperature=0.0)

    @property
    def next_unscored(self) -> int:
        return self._score_from + len(self.prompt_scores)

    def score_picks(self, end: int) -> list[Pick]:
        """Return a pick for each unscored prompt token that the logits before `end` predict."""
        prompt = self.request.prompt
        return [
            Pick(
                position=position - 1,
                sampling=_UNALTERED,
                logprobs=self._score_logprobs,
                given=prompt[position],
            )
            for position in range(self.next_unscored, min(end + 1, len(prompt)))
        ]


class Sample:
    """One sequence of tokens: the prompt, then this sample's output.

    It describes its next span to the runner, takes the tokens that come back, and decides when an
    update is due. It lives on the engine's thread.
    """

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer | None) -> None:
        request = job.request
        self.job = job
        self.index = index
        self.priority = request.priority
        self.table = PageTable()
        self.output: list[int] = []
        self.finish: Finish | None = None
        self.preemptions = 0
        self.request = request
        self._stops = StopRules(request.stopping, tokenizer, request.prompt)
        self._constraint_state = ConstraintState(request, tokenizer)
        self._vectors: list[array[float]] = []
        # The caller still needs the vectors from this position on.
        self._vectors_from = 0 if request.hidden_states else None
        if not request.generates:
            self._vectors_from = len(request.prompt) - 1
        first = request.experts_from
        self.experts = None if first is None else ExpertRows(first, first)
        self._picker = Picker(request, index, self.output, self._constraint_state)
        self._follows_text = request.constraint is not None or request.reasoning_end is not None
        self.draws, self.needs_pick = self._picker.draws, not self._picker.is_bare
        # A plain sample's decode step needs no mask, and owes the caller nothing but a token.
        self._is_plain = not (request.constraint or request.hidden_states or self.experts)
        # A token before this position is quiet, unless it is in `stop_ids`: it ends nothing, and
        # needs neither `append` nor an update. Whoever changes what an update says sets it to 0.
        self.quiet_until = 0
        self.stop_ids = request.stopping.token_ids
        # If set, quiet tokens go out in `Decoded`. Otherwise they wait in `unreported`.
        self.streams_ids = request.stream_interval == 1 and request.logprobs is None
        self._drafter = Drafter()
        self.unreported: list[Token] = []
        self._versions: tuple[VersionStart, ...] = ()
        self._report_at = 1
        self._reported = False

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.output)

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        prompt = self.request.prompt
        skip = len(prompt)
        return (*prompt[start:end], *self.output[max(start - skip, 0) : max(end - skip, 0)])

    def page_key(self, start: int, end: int) -> PageKey:
        return self.request.conditioning.page_key(start, self.tokens(start, end))

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits or hidden states."""
        if not self.request.reads_cache and self.request.imported_kv is None:
            return 0
        reusable = len(self) - 1 if self.job.forked else self.job.next_unscored - 1
        return reusable if self._vectors_from is None else min(reusable, self._vectors_from)

    def prefix_limit(self, kv: KvPages) -> int:
        """How many tokens to ask the prefix cache for, so that they end in no whole insert."""
        limit, conditioning = self.reusable_tokens, self.request.conditioning
        if not any(insert.is_whole for insert in conditioning.inserts):
            return limit
        cached = kv.cached_length(self.page_key, limit)
        cut = conditioning.last_cut(cached, kv.page_size)
        return limit if cut == cached else cut

    @property
    def is_steady(self) -> bool:
        """Whether the sample is plain, and only its newest token of output is left to compute."""
        uncomputed = len(self.request.prompt) + len(self.output) - self.table.computed
        return uncomputed == 1 and self._is_plain and self.job.forked

    @property
    def is_throttled(self) -> bool:
        return self.request.constraint is not None and self._constraint_state.is_throttled

    def span(self, start: int, end: int) -> Span:
        job, request, owed = self.job, self.request, self._vectors_from
        picks = [] if job.forked else job.score_picks(end)
        if end == len(self) and request.generates:
            picks += [each.next_pick() for each in ([self] if job.forked else job.all_samples())]
        owed = owed if owed is not None and owed < end else None
        tokens, decodes = self.tokens(start, end), job.forked and start == len(self) - 1
        exports = request.exports_kv and not job.forked and end == len(self)
        pages, slot = self.table.page_ids, self.table.state_slot
        span = Span(tokens, start, pages, picks, request.conditioning, owed, decodes, exports, slot)
        span.experts_from = self.experts.wanted_before(end) if self.experts else None
        span.prompt_length, span.pages_edition = len(request.prompt), self.table.edition
        return span

    def add_vectors(self, vectors: "array[float]", end: int) -> None:
        self._vectors.append(vectors)
        self._vectors_from = end

    def follow(self, first: "Sample", table: PageTable) -> None:
        """Continue from the prompt that the sibling `first` has computed."""
        self.table = table
        self._vectors, self._vectors_from = list(first._vectors), first._vectors_from
        self.experts = first.experts and first.experts.fork()

    def next_pick(self, after: Sequence[int] = ()) -> Pick:
        """Describe how to choose the next token, or the one that follows the drafted `after`."""
        pick = self._picker.pick(len(self.output) + len(after), after)
        if pick.counts is not None:
            pick.prompt_counts = self.job.penalised_prompt
        return pick

    def draft(self, limit: int, corpora: Sequence[Corpus]) -> tuple[int, ...]:
        request, forced = self.request, self._picker.forced_output
        if request.constraint or request.processor or request.hidden_states or forced:
            return ()  # These features need every token settled before the next.
        room = self.job.token_limit - len(self.output) - 1
        return self._drafter.draft(self.tokens, len(self), min(limit, room), corpora)

    def verify(self, draft: Sequence[int], chosen: Sequence[Token]) -> int:
        """Append the drafted tokens for as long as the model chose the same, and count them."""
        accepted = 0
        for guess, token in zip(draft, chosen, strict=False):
            if self.finish is not None or token.token_id != guess:
                break
            self.append(token)
            accepted += 1
        self._drafter.learn(len(draft), accepted)
        return accepted

    def append(self, token: Token) -> Fault | None:
        """Add a token, and finish if a rule says so. Return a fault if the constraint failed."""
        version = self.job.weight_version
        if version is not None and not (self._versions and self._versions[-1].version == version):
            self._versions += (VersionStart(version, len(self.output)),)
        if self.job.token_limit == 0:
            self.finish = Finish("length", lookahead=token)
            return None
        token_id, picker, state = token.token_id, self._picker, self._constraint_state
        self.output.append(token_id)
        self.unreported.append(token)
        if picker.counts is not None:
            picker.counts[token_id] += 1
        problem = state.advance(token_id) if self._follows_text else None
        self.finish = self._stops.check(
            token_id, ends_constraint=self._follows_text and state.ended
        )
        if self.finish is None and len(self.output) == self.job.token_limit:
            self.finish = Finish("length")
        elif self.finish is None and len(self.output) == len(picker.forced_output):
            self.finish = Finish("stop")
        return Fault(Cause.NO_VALID_TOKEN, problem) if problem and not self.finish else None

    def next_notable_position(self) -> int:
        """Return the position of the next token that is not quiet, stop tokens aside."""
        request, picker = self.request, self._picker
        if self._follows_text or request.stopping.strings or picker.counts is not None:
            return 0
        count = min(self.job.token_limit, len(picker.forced_output) or self.job.token_limit)
        if request.stream_interval is not None and not self.streams_ids:
            count = min(count, self._report_at)
        return len(request.prompt) + count - 1

    def due_update(self) -> Update | None:
        """Take the update that the caller should get now, if one is due."""
        interval, produced = self.request.stream_interval, len(self.output)
        if self.finish is None:
            if interval is None or produced < self._report_at or self._stops.holds_update:
                return None
            self._report_at = produced + interval - (produced - 1) % interval
        elif self.experts:
            self.finish = replace(self.finish, experts=self.experts.up_to(len(self) - 1))
        job = self.job
        tokens, self.unreported = tuple(self.unreported), []
        scores = job.final_scores if job.forked and not self._reported else ()
        self._reported = True
        vectors, self._vectors = tuple(self._vectors), []
        return Update(
            self.request,
            self.index,
            self.finish,
            tokens,
            job.cached_tokens or 0,
            job.stored_tokens,
            scores,
            vectors,
            self._constraint_state.reasoning_tokens,
            self._drafter.drafted,
            self._drafter.accepted,
            self._versions,
            self.preemptions,
            job.timing,
        )
