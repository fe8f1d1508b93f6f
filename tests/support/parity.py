"""Comparisons with transformers that tests/server/model runs on the CPU and tests/gpu on CUDA.

`serve` is `servers.serve` with a back end's flags bound. Each returns the error that it measured.
"""

from functools import partial

import torch

from tests.support import scenarios
from tests.support.checkpoints import random_prompts
from tests.support.oracle import TOLERANCE, Oracle, largest_error

# Random weights differ between CPUs, so somewhere two tokens will be within rounding of a tie.
TIE = 1e-4
_PROMPTS = random_prompts(70, 9, 33, 40)
_TOKENS = 16


def check_float32(serve, folder, scenario=scenarios.with_chunked_prefill):
    answers = scenario(partial(serve, folder, dtype="float32"), _PROMPTS, _TOKENS)
    oracle = Oracle(folder)
    return max(oracle.check(answer, TIE) for answer in answers)


def check_half_precision(serve, folder, device, dtype="bfloat16"):
    """Our error against float32 is at most twice that of transformers in the same type."""
    start = partial(serve, folder, dtype=dtype)
    answers = scenarios.with_chunked_prefill(start, random_prompts(200, 9, 90, 150), _TOKENS)
    exact, rounded = Oracle(folder), Oracle(folder, device, getattr(torch, dtype))
    ours, theirs = [], []
    for answer in answers:
        tokens = answer.prompt + answer.ids
        truth = exact.scores(tokens)
        ours.append(torch.tensor(answer.prompt_logprobs + answer.logprobs) - truth)
        theirs.append(rounded.scores(tokens) - truth)
    # Root mean square: the largest of a few hundred rounding errors is too much a matter of luck.
    our_error, their_error = (torch.cat(each).square().mean().sqrt() for each in (ours, theirs))
    # The lower bound shows that the arithmetic was not float32 after all.
    assert their_error / 4 < our_error <= 2 * their_error
    return (our_error / their_error).item()


def check_rescoring(start, prompts):
    single, batched, rescored = scenarios.decoded_batched_and_rescored(start, prompts)
    assert batched.ids == single.ids
    assert [best for (best,) in rescored.top] == single.ids
    error = largest_error([batched.logprobs, rescored.prompt_logprobs], [single.logprobs] * 2)
    assert error < TOLERANCE
    return error
