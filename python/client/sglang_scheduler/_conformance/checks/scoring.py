"""Checks of the logprobs of prompt tokens."""

import math
from typing import Any

from sglang_scheduler._conformance.replies import Scores
from sglang_scheduler._conformance.requests import PROMPT, Request
from sglang_scheduler._conformance.samples import rows_of, same_greedy
from sglang_scheduler._conformance.target import Target, fresh_prompt
from sglang_scheduler._conformance.verdicts import Skipped, close, equal, expect


def _scored(target: Target, **fields: Any) -> Scores:
    return target.sample(**{"tokens": 1, "score_from": 0, **fields}).complete.scores


def check_covers_the_prompt(target: Target) -> None:
    scores = _scored(target)
    equal("the scored ids", scores.ids, list(PROMPT))
    equal("the count of scores", len(scores.values), len(PROMPT))


def check_only_the_first_has_no_value(target: Target) -> None:
    scores = _scored(target).values
    equal("the first score", scores[:1], [None])
    holds = all(each is not None and -math.inf < each <= 1e-4 for each in scores[1:])
    expect(holds, "the other scores", "finite, and at most 0", scores[1:])


def check_top_rows_are_aligned(target: Target) -> None:
    rows = rows_of(_scored(target, top=2).top_rows)
    equal("the sizes of the top rows", [len(row) for row in rows], [0] + [2] * (len(PROMPT) - 1))


def check_starts_where_asked(target: Target) -> None:
    part, whole = _scored(target, score_from=3), _scored(target).values
    equal("the scored ids", part.ids, list(PROMPT[3:]))
    scores = part.values
    equal("the first score", scores[:1], [None])
    for at in range(4, len(PROMPT)):
        close(f"the score of position {at}", scores[at - 3], whole[at], target.tolerance)


def check_absent_from_minus_one(target: Target) -> None:
    equal("prompt logprobs", target.sample(top=2).complete.scores.values, [])


def check_comes_in_the_first_chunk(target: Target) -> None:
    sample = target.sample(score_from=0, stream=True)
    counts = [len(chunk.scores.values) for chunk in sample.chunks]
    equal("the count of scores in each chunk", counts, [len(PROMPT)] + [0] * (len(counts) - 1))


def check_needs_no_output(target: Target) -> None:
    if target.dialect.refuses_zero_tokens:
        raise Skipped(f"the {target.dialect.name} protocol cannot only read a prompt")
    complete = target.sample(tokens=0, top=1, score_from=0).complete
    equal(target.dialect.name_of("ids"), complete.ids, [])
    equal("the count of scores", len(complete.scores.values), len(PROMPT))
    equal("the count of top rows", len(complete.scores.top_rows), len(PROMPT))


def check_agrees_with_sampling(target: Target) -> None:
    sample = target.sample(tokens=12, top=0)
    scores = _scored(target, prompt=[*PROMPT, *sample.ids]).values[len(PROMPT) :]
    for at in range(12):
        close(f"token {at}, scored as a prompt", scores[at], sample.logprobs[at], target.tolerance)


def check_long_output_is_batch_invariant(target: Target) -> None:
    """Some kernels change their arithmetic with the batch, or from 256 tokens up."""
    target.need_room(len(PROMPT) + 302)
    alone = target.sample(tokens=300, top=5, stream=True)
    others = [target.start(Request(prompt=fresh_prompt(5 + at), tokens=24)) for at in range(7)]
    beside = target.sample(tokens=300, top=0, stream=True)
    same_greedy("beside seven others", beside, alone, target.tolerance)
    for call in others:
        call.expect_success()
    scores = _scored(target, prompt=[*PROMPT, *alone.ids]).values[len(PROMPT) :]
    for at in range(300):
        close(f"token {at}, scored as a prompt", scores[at], alone.logprobs[at], target.tolerance)
