"""The sampler for a list and a tail, against the torch sampler on the same logits in full."""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from sglang_ref_server.engine.events import Fault, Token
from sglang_ref_server.engine.request import Logprobs, Sampling
from sglang_ref_server.engine.runner import DecodeBatch, Pick
from sglang_ref_server.model import sampler as torch_sampler
from sglang_ref_server.model.ops.torch_ops import TorchOps
from sglang_ref_server.sim.sampler import Choices
from sglang_ref_server.sim.sparse_sampler import SparseLogits, choose

from .picks import VOCAB, random_pick

LISTED, TAIL = 12, -1.5  # So high a tail is often drawn from, and often cut.


def random_logits(rows):
    generator = np.random.default_rng(0)
    ids = np.array([generator.permutation(VOCAB)[:LISTED] for _ in range(rows)])
    return SparseLogits(ids, generator.normal(0, 3, ids.shape).astype(np.float32), TAIL, VOCAB)


def sparse(logits, picks):
    token_ids, details = choose(logits, Choices.of(picks, DecodeBatch()))
    return [details.get(row) or Token(token_id) for row, token_id in enumerate(token_ids)]


def dense(logits, picks):
    whole = np.full((len(picks), VOCAB), TAIL, np.float32)
    np.put_along_axis(whole, logits.ids, logits.values, axis=1)
    ops = TorchOps(torch.device("cpu"), torch.float32)
    return torch_sampler.sample(ops, [(torch.tensor(whole), picks)])


def test_logprobs_ranks_and_faults_are_those_of_the_whole_row():
    chance, logits = random.Random(1), random_logits(400)
    picks = []
    for _ in logits.ids:
        top, raw = chance.choice([3, 30, VOCAB]), chance.random() < 0.3
        wanted = Logprobs(top=top, token_ids=(0, 7, 200), raw=raw, ranks=True)
        picks.append(replace(random_pick(chance), logprobs=wanted, given=chance.randrange(VOCAB)))
    for ours, theirs in zip(sparse(logits, picks), dense(logits, picks), strict=True):
        if isinstance(theirs, Fault):
            # sim lets a script force a token that the mask forbids.
            assert ours == theirs or ours.logprob == -math.inf
            continue
        values = ([t.logprob, *t.top_logprobs, *t.requested_logprobs] for t in (ours, theirs))
        assert next(values) == pytest.approx(next(values), abs=1e-4)
        assert (ours.token_id, ours.rank) == (theirs.token_id, theirs.rank)
        possible = sum(value > -math.inf for value in theirs.top_logprobs)
        assert ours.top_ids[:possible] == theirs.top_ids[:possible]
        assert len(set(ours.top_ids)) == len(theirs.top_ids)


@pytest.mark.parametrize(
    "cases", [pytest.param(4, marks=pytest.mark.thorough), pytest.param(60, marks=pytest.mark.slow)]
)
def test_evenly_spaced_draws_fall_on_the_same_tokens(cases):
    chance, logits, draws = random.Random(2), random_logits(cases), 600
    for row in range(cases):
        pick = replace(random_pick(chance), logprobs=None)
        picks = [replace(pick, uniform=(step + 0.5) / draws) for step in range(draws)]
        rows = logits.rows([row] * draws)
        ours, theirs = (
            Counter(getattr(each, "token_id", None) for each in sample(rows, picks))
            for sample in (sparse, dense)
        )
        assert max(abs(ours[token] - theirs[token]) for token in ours | theirs) <= 1


@pytest.mark.parametrize(
    ("sampling", "drawn"),
    [
        (Sampling(), range(10)),
        (Sampling(top_k=4), [0, 1, 3, 5]),
        (Sampling(top_p=0.68), [0, 1, 2, 3, 5]),
        (Sampling(min_p=0.3), [3, 5]),
        (Sampling(top_k=4, top_p=0.68, renormalises=True), [3, 5]),
    ],
)
def test_a_cut_may_fall_within_the_tail(sampling, drawn):
    """Tokens 3 and 5 have a share of 4/16 each, and the other eight have 1/16."""
    ids, values = np.array([[5, 3]] * 64), np.full((64, 2), math.log(4), np.float32)
    picks = [Pick(0, sampling, None, uniform=(step + 0.5) / 64) for step in range(64)]
    tokens = sparse(SparseLogits(ids, values, 0.0, 10), picks)
    assert sorted({token.token_id for token in tokens}) == list(drawn)


def test_nothing_is_as_large_as_the_vocabulary():
    """No machine has room for a row of this one."""
    logits = random_logits(1)._replace(vocab_size=2**45, tail=-40.0)
    sampling = Sampling(top_p=0.9, top_k=50, presence_penalty=1, logit_bias={10**9: 80})
    pick = Pick(0, sampling, Logprobs(top=20, token_ids=(9**9,)), counts={5: 1}, banned=(6,))
    (token,) = sparse(logits, [pick])
    assert (token.token_id, token.top_ids[0], len(token.top_ids)) == (10**9, 10**9, 20)
    assert token.requested_logprobs[0] == pytest.approx(-80)
