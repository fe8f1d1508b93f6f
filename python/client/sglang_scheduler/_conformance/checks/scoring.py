"""The logprobs of prompt tokens."""

import math
from typing import Any

from sglang_scheduler._conformance.samples import (
    prompt_scores,
    rows_of,
    same_greedy,
)
from sglang_scheduler._conformance.target import Target, fresh_prompt
from sglang_scheduler._conformance.verdicts import Skipped, close, equal, expect
from sglang_scheduler._conformance.wires import PROMPT, Ask


def _scored(target: Target, **fields: Any) -> Any:
    return target.sample(**{"tokens": 1, "score_from": 0, **fields}).complete


def check_covers_the_prompt(target: Target) -> None:
    complete = _scored(target)
    equal("the scored ids", list(complete.input_logprobs.token_ids), list(PROMPT))
    equal("the count of scores", len(prompt_scores(complete)), len(PROMPT))


def check_only_the_first_has_no_value(target: Target) -> None:
    scores = prompt_scores(_scored(target))
    equal("the first score", scores[:1], [None])
    holds = all(each is not None and -math.inf < each <= 1e-4 for each in scores[1:])
    expect(holds, "the other scores", "finite, and at most 0", scores[1:])


def check_top_rows_are_aligned(target: Target) -> None:
    rows = rows_of(_scored(target, top=2).input_logprobs.top_logprobs)
    equal("the sizes of the top rows", [len(row) for row in rows], [0] + [2] * (len(PROMPT) - 1))


def check_starts_where_asked(target: Target) -> None:
    part, whole = _scored(target, score_from=3), prompt_scores(_scored(target))
    equal("the scored ids", list(part.input_logprobs.token_ids), list(PROMPT[3:]))
    scores = prompt_scores(part)
    equal("the first score", scores[:1], [None])
    for at in range(4, len(PROMPT)):
        close(f"the score of position {at}", scores[at - 3], whole[at], target.tolerance)


def check_absent_from_minus_one(target: Target) -> None:
    equal("prompt logprobs", prompt_scores(target.sample(top=2).complete), [])


def check_comes_in_the_first_chunk(target: Target) -> None:
    sample = target.sample(score_from=0, stream=True)
    counts = [len(prompt_scores(chunk)) for chunk in sample.chunks]
    equal("the count of scores in each chunk", counts, [len(PROMPT)] + [0] * (len(counts) - 1))


def check_needs_no_output(target: Target) -> None:
    if target.wire.is_vllm:
        raise Skipped("the vllm protocol cannot only read a prompt")
    complete = _scored(target, tokens=0, top=1)
    equal("output_ids", list(complete.output_ids), [])
    equal("the count of scores", len(prompt_scores(complete)), len(PROMPT))
    equal("the count of top rows", len(complete.input_logprobs.top_logprobs), len(PROMPT))


def check_agrees_with_sampling(target: Target) -> None:
    sample = target.sample(tokens=12, top=0)
    scores = prompt_scores(_scored(target, prompt=[*PROMPT, *sample.ids]))[len(PROMPT) :]
    for at in range(12):
        close(f"token {at}, scored as a prompt", scores[at], sample.logprobs[at], target.tolerance)


def check_long_output_is_batch_invariant(target: Target) -> None:
    """Some kernels change their arithmetic with the batch, or from 256 tokens up."""
    target.need_room(len(PROMPT) + 302)
    alone = target.sample(tokens=300, top=5)
    others = [target.start(Ask(prompt=fresh_prompt(5 + at), tokens=24)) for at in range(7)]
    same_greedy("beside seven others", target.sample(tokens=300, top=0), alone, target.tolerance)
    for call in others:
        call.succeeded()
    scores = prompt_scores(_scored(target, prompt=[*PROMPT, *alone.ids]))[len(PROMPT) :]
    for at in range(300):
        close(f"token {at}, scored as a prompt", scores[at], alone.logprobs[at], target.tolerance)
