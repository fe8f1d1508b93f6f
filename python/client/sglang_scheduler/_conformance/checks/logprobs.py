"""Checks of the logprobs of output tokens."""

import math

from sglang_scheduler._conformance.requests import PROMPT
from sglang_scheduler._conformance.samples import Sample, is_near_best, rows_of
from sglang_scheduler._conformance.target import FORCE, Target
from sglang_scheduler._conformance.verdicts import Skipped, close, equal, expect


def _best(sample: Sample) -> list[float]:
    return sorted((value for _, value in sample.rows[0]), reverse=True)


def check_absent_unless_asked(target: Target) -> None:
    sample = target.sample()
    equal("output logprobs", sample.logprobs, [])
    equal("prompt logprobs", sample.complete.scores.values, [])


def check_one_for_each_token(target: Target) -> None:
    for stream in (False, True):
        sample = target.sample(tokens=5, top=0, stream=stream)
        equal(f"the logprobs' ids, stream={stream}", sample.logprob_ids, sample.ids)
        equal(f"the count of logprobs, stream={stream}", len(sample.logprobs), 5)


def check_travel_with_their_chunk(target: Target) -> None:
    for chunk in target.sample(top=2, stream=True).chunks:
        equal("the ids of a chunk's logprobs", chunk.logprobs.ids, chunk.ids)
        equal("the count of a chunk's top rows", len(chunk.logprobs.top_rows), len(chunk.ids))


def check_are_probabilities(target: Target) -> None:
    sample = target.sample(top=5)
    for value in sample.logprobs:
        expect(-math.inf < value <= 1e-4, "a logprob", "finite, and at most 0", value)
    for row in sample.rows:
        mass = sum(math.exp(min(value, 1)) for _, value in row)
        expect(0 < mass <= 1.02, "a top row's total probability", "above 0, and at most 1", mass)


def check_top_rows_have_the_asked_size(target: Target) -> None:
    sizes = [len(dict(row)) for row in target.sample(top=3).rows]
    equal("the distinct ids in each top row", sizes, [3] * 4)


def check_top_rows_are_sorted(target: Target) -> None:
    first_ranked = 1 if target.dialect.rows_open_with_chosen_token else 0
    for row in target.sample(top=5).rows:
        values = [value for _, value in row[first_ranked:]]
        equal("a top row", values, sorted(values, reverse=True))


def check_top_rows_hold_the_best(target: Target) -> None:
    short, long = (target.sample(tokens=1, top=top, bias={PROMPT[0]: FORCE}) for top in (2, 10))
    for rank in range(2):
        what = f"rank {rank} in a row of 2, against a row of 10"
        close(what, _best(short)[rank], _best(long)[rank], target.tolerance)


def check_greedy_token_tops_its_row(target: Target) -> None:
    sample = target.sample(top=5)
    for token, value, row in zip(sample.ids, sample.logprobs, sample.rows, strict=True):
        close(f"the logprob of {token}", value, max(each for _, each in row), target.tolerance)
        expect(is_near_best(token, row, target.tolerance), "the token", f"the best of {row}", token)


def check_temperature_rule(target: Target) -> None:
    """A protocol reads logprobs either before temperature or after it."""
    # No top_k is set, since an engine may take top_k 1 for greedy and leave out the temperature.
    plain, cold = (
        _best(target.sample(tokens=1, top=20, sampling={"temperature": each})) for each in (1, 0.25)
    )
    equal("the size of a top row at temperature 0.25", len(cold), len(plain))
    scale = 1 if target.dialect.has_raw_logprobs else 4
    # A row's last place is left out, since an engine may give it to an unlikely drawn token.
    last = max(len(plain) - 2, 0)
    actual, expected = cold[0] - cold[last], (plain[0] - plain[last]) * scale
    close("a top row's spread at temperature 0.25", actual, expected, 2 * scale * target.tolerance)


def check_come_before_truncation(target: Target) -> None:
    whole = _best(target.sample(tokens=1, top=3))
    for top_k in (1, 2):  # The first may take the greedy path, which truncates nothing.
        cut = _best(target.sample(tokens=1, top=3, sampling={"temperature": 1, "top_k": top_k}))
        for rank in range(3):
            close(f"rank {rank} with top_k {top_k}", cut[rank], whole[rank], target.tolerance)


def check_no_nan_from_a_narrow_sampler(target: Target) -> None:
    sample = target.sample(top=5, sampling={"temperature": 0.01, "top_p": 0.3})
    values = sample.logprobs + [value for row in sample.rows for _, value in row]
    expect(values and not any(map(math.isnan, values)), "the logprobs", "no NaN", values)


def check_of_named_tokens(target: Target) -> None:
    if "token_ids_logprob" in target.dialect.lacks:
        raise Skipped(f"the {target.dialect.name} protocol does not serve token_ids_logprob")
    best = target.sample(tokens=1, top=3).rows[0][::-1]
    named = [token for token, _ in best]
    sample = target.sample(tokens=2, top=0, token_ids_logprob=named)
    rows = rows_of(sample.complete.logprobs.named_rows)
    equal("the ids of each row", [[token for token, _ in row] for row in rows], [named] * 2)
    for (token, actual), (_, expected) in zip(rows[0], best, strict=True):
        close(f"the logprob of {token}", actual, expected, target.tolerance)
