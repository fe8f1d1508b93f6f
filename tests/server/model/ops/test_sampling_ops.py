"""The sampling ops on what a small model never gives them: wide vocabularies and exact ties."""

import itertools
import math
import random

import pytest
import torch

from sglang_ref_server.engine.request import Sampling
from sglang_ref_server.model.ops import native
from sglang_ref_server.model.ops.torch_ops import TorchOps
from tests.support.sampling import distribution


@pytest.fixture(params=["torch", *native.instruction_sets()])
def ops(request):
    if request.param == "torch":
        return TorchOps(torch.device("cpu"), torch.float32)
    return native.NativeOps(request.param, threads=2)


@pytest.mark.parametrize("seed", range(12))
def test_a_draw_inverts_the_kept_tokens_cumulative_distribution(ops, seed):
    chance = random.Random(seed)
    vocab = chance.choice([2, 129, 5000])
    rows = []
    for _ in range(12):
        digits = chance.choice([0, 3])  # Whole numbers put many ties at the cut.
        logits = torch.tensor([round(chance.gauss(0, 1), digits) for _ in range(vocab)])
        options = {
            "top_k": chance.choice([1, 128, 129, 3000, vocab, vocab]),
            "top_p": chance.choice([0.31, 0.93, 1.0]),
            "min_p": chance.choice([0.0, 0.0, 0.02]),
        }
        kept = dict(sorted(distribution(logits.double(), **options).items()))
        ends = dict(zip(kept, itertools.accumulate(kept.values()), strict=True))
        token = chance.choice(list(kept))
        rows += [
            (logits, Sampling(**options), 0.0, min(kept)),
            (logits, Sampling(**options), ends[token] - kept[token] / 2, token),
            (logits, Sampling(**options), math.nextafter(1, 0), max(kept)),
        ]
    logits, sampling, uniforms, expected = zip(*rows, strict=True)
    logprobs = ops.log_softmax(torch.stack(logits), [1.0] * len(rows))
    assert tuple(ops.draw(logprobs, sampling, uniforms).tolist()) == expected


def test_a_banned_token_is_never_drawn(ops):
    logprobs = torch.tensor([[0, 0.5, 0, 0.5, 0]] * 3).log()
    drawn = ops.draw(logprobs, [Sampling()] * 3, [0.0, 0.5, math.nextafter(1, 0)])
    assert drawn.tolist() == [1, 3, 3]


def test_top_puts_the_lower_id_first_in_a_tie(ops):
    values = torch.tensor([[-math.inf, -2.0, -0.0, 0.0, -2.0, -math.inf, -1e-30]])
    assert ops.top(values, 7).tolist() == [[2, 3, 6, 1, 4, 0, 5]]
