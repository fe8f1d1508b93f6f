"""Checks of the token counts."""

import itertools

from sglang_scheduler._conformance.requests import PROMPT, Request
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import equal


def check_prompt_tokens_in_every_message(target: Target) -> None:
    target.need_field("final_counts")
    for stream in (False, True):
        for sample in target.samples(Request(n=target.n_or_one(3), stream=stream)):
            for body in (*sample.chunks, sample.complete):
                equal("prompt_tokens", body.prompt_tokens, len(PROMPT))


def check_completion_tokens_are_per_sample(target: Target) -> None:
    counts = [sample.complete.completion_tokens for sample in target.samples(Request(n=3))]
    equal("completion_tokens", counts, [4, 4, 4])


def check_chunks_count_their_tokens(target: Target) -> None:
    is_running_total = target.dialect.chunks_count_running_total
    for sample in target.samples(Request(n=target.n_or_one(3), stream=True)):
        sizes = [len(chunk.ids) for chunk in sample.chunks]
        expected = list(itertools.accumulate(sizes)) if is_running_total else sizes
        equal("completion_tokens", [chunk.completion_tokens for chunk in sample.chunks], expected)


def check_streamed_complete_has_the_total(target: Target) -> None:
    target.need_field("final_counts")
    sample, tokens = target.chunked_sample()
    equal("completion_tokens", sample.complete.completion_tokens, tokens)


def check_output_leaves_out_the_prompt(target: Target) -> None:
    equal(
        target.dialect.name_of("ids"),
        target.sample(tokens=3, bias={PROMPT[2]: FORCE}).ids,
        [PROMPT[2]] * 3,
    )
