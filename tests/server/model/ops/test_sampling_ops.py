"""The sampling ops on what a small model never gives them: wide vocabularies and exact ties."""

import math
import random

import pytest
import torch

from sglang_ref_server.engine.request import Sampling
from sglang_ref_server.model.ops import native
from sglang_ref_server.model.ops.torch_ops import TorchOps
from tests.support.sampling import check_draws


@pytest.fixture(params=["torch", *native.instruction_sets()])
def ops(request):
    if request.param == "torch":
        return TorchOps(torch.device("cpu"), torch.float32)
    return native.NativeOps(request.param, threads=2)


@pytest.mark.parametrize("seed", range(12))
def test_a_draw_inverts_the_kept_tokens_cumulative_distribution(ops, seed):
    chance = random.Random(seed)
    vocab = chance.choice([2, 129, 5000])
    check_draws(ops, chance, vocab)


def test_a_banned_token_is_never_drawn(ops):
    logprobs = torch.tensor([[0, 0.5, 0, 0.5, 0]] * 3).log()
    drawn = ops.draw(logprobs, [Sampling()] * 3, [0.0, 0.5, math.nextafter(1, 0)])
    assert drawn.tolist() == [1, 3, 3]


def test_top_puts_the_lower_id_first_in_a_tie(ops):
    values = torch.tensor([[-math.inf, -2.0, -0.0, 0.0, -2.0, -math.inf, -1e-30]])
    assert ops.top(values, 7).tolist() == [[2, 3, 6, 1, 4, 0, 5]]
