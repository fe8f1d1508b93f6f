"""The progress of one request and of each of its samples."""

from collections import Counter
from collections.abc import Sequence

from sglang_scheduler.text import Tokenizer

from . import draws
from .drafts import Drafter
from .events import Finish, Token, Update
from .kv import PageTable
from .request import Logprobs, Request, Sampling
from .runner import Pick
from .stops import StopRules

_UNALTERED = Sampling()


class Job:
    """A request in the engine. Sample 0 computes the prompt, and the others then fork from it."""

    def __init__(self, request: Request, max_length: int, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.token_limit = request.token_limit(max_length)
        self.cached_tokens: int | None = None
        self.forked = False
        self.samples = {
            index: Sample(self, index, StopRules(request.stopping, self.token_limit, tokenizer))
            for index in range(request.n)
        }
        self.prompt_scores: list[Token] = []
        self._score_from = len(request.prompt)
        if request.score_prompt_from is not None:
            self._score_from = request.score_prompt_from
        self._score_logprobs = Logprobs(top=request.logprobs.top if request.logprobs else 0)

    @property
    def next_unscored(self) -> int:
        return self._score_from + len(self.prompt_scores)

    def score_picks(self, end: int) -> list[Pick]:
        """The prompt tokens still to score that the logits before `end` predict."""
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
    """One sequence of tokens: the prompt, then this sample's output."""

    def __init__(self, job: Job, index: int, stops: StopRules) -> None:
        self.job = job
        self.index = index
        self.table = PageTable()
        self.output: list[int] = []
        self.finish: Finish | None = None
        self._request = job.request
        self._stops = stops
        self._drafter = Drafter()
        self._counts: Counter[int] | None = Counter() if job.request.sampling.penalises else None
        self._unreported: list[Token] = []
        self._report_at = 1
        self._reported = False

    def __len__(self) -> int:
        return len(self._request.prompt) + len(self.output)

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        prompt = self._request.prompt
        skip = len(prompt)
        return (*prompt[start:end], *self.output[max(start - skip, 0) : max(end - skip, 0)])

    @property
    def reusable_tokens(self) -> int:
        """How much may come from the prefix cache, which holds no logits."""
        return len(self) - 1 if self.job.forked else self.job.next_unscored - 1

    def next_pick(self, after: Sequence[int] = ()) -> Pick:
        """How to choose the next token, or the one that would follow the drafted `after`."""
        request = self._request
        stopping = request.stopping
        produced = len(self.output) + len(after)
        draws_at_random = request.sampling.temperature > 0
        counts = self._counts
        return Pick(
            position=len(request.prompt) + produced - 1,
            sampling=request.sampling,
            logprobs=request.logprobs,
            uniform=draws.uniform(request.seed, self.index, produced) if draws_at_random else 0.0,
            counts=counts + Counter(after) if after and counts is not None else counts,
            banned=stopping.banned_before_min if produced < stopping.min_new_tokens else (),
        )

    def draft(self, limit: int) -> tuple[int, ...]:
        room = self.job.token_limit - len(self.output) - 1
        return self._drafter.draft(self.tokens, len(self), min(limit, room))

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

    def append(self, token: Token) -> None:
        if self.job.token_limit == 0:
            self.finish = Finish("length", lookahead=token)
            return
        self.output.append(token.token_id)
        self._unreported.append(token)
        if self._counts is not None:
            self._counts[token.token_id] += 1
        self.finish = self._stops.check(token.token_id)

    def due_update(self) -> Update | None:
        """The update that the caller should get now, if any."""
        interval, produced = self._request.stream_interval, len(self.output)
        if self.finish is None:
            if interval is None or produced < self._report_at or self._stops.holding:
                return None
            self._report_at = produced + interval - (produced - 1) % interval
        job = self.job
        tokens, self._unreported = tuple(self._unreported), []
        scores = tuple(job.prompt_scores) if job.forked and not self._reported else ()
        self._reported = True
        cached, drafts = job.cached_tokens or 0, (self._drafter.drafted, self._drafter.accepted)
        return Update(self._request, self.index, tokens, cached, scores, self.finish, *drafts)
