"""Checks that each sampling option has its effect."""

import math

from sglang_scheduler._conformance.requests import PROMPT, Request, Sampling
from sglang_scheduler._conformance.samples import Sample
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import Skipped, close, equal, expect


def _only_the_best_is_drawn(target: Target, what: str, **sampling: float) -> None:
    """Judge each token by its own top row, so that no second run has to agree."""
    sample = target.sample(tokens=16, top=5, sampling={"temperature": 2, **sampling})
    equal("the count of top rows", len(sample.rows), 16)
    for token, row in zip(sample.ids, sample.rows, strict=True):
        best = max(value for _, value in row)
        holds = best - dict(row).get(token, -math.inf) <= target.tolerance
        # More tokens may tie than a row holds.
        holds = holds or all(value == best for _, value in row)
        expect(holds, f"the token with {what}", f"the best of {row}", token)


def _gap_after_one(target: Target, **sampling: float) -> float:
    """Measure how far a token that was just generated is ahead of one that was not."""
    if target.dialect.has_raw_logprobs:
        name = target.dialect.name
        raise Skipped(f"{name}'s logprobs come before penalties, so they cannot show them")
    seen, unseen = 65, 66
    # The first bias wins the first step. The second keeps its token in the row.
    bias = {seen: FORCE, unseen: FORCE / 2}
    row = dict(target.sample(tokens=2, top=2, bias=bias, sampling=sampling).rows[1])
    equal("the ids of the top row", sorted(row), [seen, unseen])
    return row[seen] - row[unseen]


def _seeded(target: Target, seed: int, n: int = 1) -> list[Sample]:
    if not target.adapter.takes_seed():
        raise Skipped("the protocol has no seed, and the server lists no such extension")
    # With so few candidates, rounding seldom moves a draw across a boundary.
    sampling: Sampling = {"temperature": 2, "top_k": 4}
    return target.samples(Request(seed=seed, n=n, tokens=16, sampling=sampling))


def check_temperature_zero_is_greedy(target: Target) -> None:
    _only_the_best_is_drawn(target, "temperature 0", temperature=0)


def check_top_k(target: Target) -> None:
    _only_the_best_is_drawn(target, "top_k 1", top_k=1)


def check_top_p(target: Target) -> None:
    _only_the_best_is_drawn(target, "top_p 1e-6", top_p=1e-6)


def check_min_p(target: Target) -> None:
    _only_the_best_is_drawn(target, "min_p 0.999", min_p=0.999)


def check_zeros_mean_defaults(target: Target) -> None:
    target.need_field("zero_defaults")
    target.need_risk()  # Taken as it is, top_k 0 leaves the sampler nothing to draw.
    expected = target.sample(tokens=1, top=5)
    zeros = {"temperature": 1, "top_p": 0, "top_k": 0, "repetition_penalty": 0}
    actual = target.sample(tokens=1, top=5, n=0, sampling=zeros)
    best = [max(value for _, value in each.rows[0]) for each in (actual, expected)]
    close("the best logprob", best[0], best[1], target.tolerance)


def check_logit_bias(target: Target) -> None:
    target.need_generation()
    target.need_field("bias")
    expect(target.obeys_bias(), "the ids with a bias of 100", f"only {PROMPT[1]}", "others")
    equal("the ids with a bias of 100", target.sample(bias={PROMPT[1]: FORCE}).ids, [PROMPT[1]] * 4)
    (best,) = target.sample(tokens=1).ids
    ids = target.sample(tokens=1, bias={best: -FORCE}).ids
    expect(ids != [best], "the id with a bias of -100", f"not {best}", ids)


def check_frequency_penalty(target: Target) -> None:
    drop = _gap_after_one(target) - _gap_after_one(target, frequency_penalty=2)
    close("the drop of a token seen once", drop, 2, 4 * target.tolerance)


def check_presence_penalty(target: Target) -> None:
    drop = _gap_after_one(target) - _gap_after_one(target, presence_penalty=2)
    close("the drop of a token seen once", drop, 2, 4 * target.tolerance)


def check_seed_repeats(target: Target) -> None:
    def eight_samples() -> list[list[int]]:
        n = target.n_or_one(8)
        return [each.ids[:8] for seed in range(8 // n) for each in _seeded(target, seed, n)]

    # A server that drops the seed repeats almost no sample; rounding may spoil a few.
    first, second = eight_samples(), eight_samples()
    repeats = sum(a == b for a, b in zip(first, second, strict=True))
    expect(repeats >= 4, "seeded samples, run again", repr(first), second)


def check_seeds_differ(target: Target) -> None:
    outputs = [_seeded(target, seed)[0].ids for seed in range(4)]
    expect(outputs.count(outputs[0]) < 4, "the outputs of seeds 0 to 3", "not all alike", outputs)


def check_seeded_samples_differ(target: Target) -> None:
    outputs = [each.ids for each in _seeded(target, 7, n=8)]
    expect(outputs.count(outputs[0]) < 8, "eight samples of seed 7", "not all alike", outputs)
