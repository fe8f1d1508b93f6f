"""The sampler through gRPC, against its formulas applied to transformers' logits."""

import math
from collections import Counter
from itertools import product

import pytest
import torch

from sglang_ref_server.checkpoint.tiny.tokenizer import EOS, SPECIAL_IDS, VOCAB_SIZE
from tests.support import sampling
from tests.support.answers import ask, ask_together, request
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.sampling import PROMPT

EOS_ID = SPECIAL_IDS[EOS]
FLOAT32_MAX = torch.finfo(torch.float32).max


@pytest.mark.parametrize("name", sampling.DISTRIBUTIONS)
@pytest.mark.shows("temperature", "top_p", "top_k", "min_p")
@pytest.mark.thorough
def test_frequencies_match_the_distribution_and_not_a_near_miss(server, oracle, name):
    sampling.check_frequencies(server, oracle, name)


@pytest.mark.thorough
def test_top_p_is_measured_before_top_k_renormalises(server, oracle):
    logits = oracle.logits(PROMPT)[-1]
    best = sampling.distribution(logits, top_k=6)
    top_p = logits.softmax(0)[list(best)].sum().item()
    assert sum(list(best.values())[:-1]) > top_p, "renormalising would drop no token"
    assert sampling.first_tokens(server, top_k=6, top_p=top_p).keys() == best.keys()


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("name", sampling.ADJUSTMENTS)
@pytest.mark.shows("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias")
def test_penalties_bias_and_bans_follow_their_formulas(server, oracle, name, temperature):
    sampling.check_adjustment(server, oracle, name, temperature)


def test_each_row_of_a_batch_keeps_its_own_options(server, oracle):
    everyone = [
        {**options, "temperature": index % 3 * 0.6, "top_k": index, "top_logprobs_num": index % 4}
        for index, options in enumerate([{}, *sampling.ADJUSTMENTS.values()])
    ]
    whole = {"token_ids_logprob": range(VOCAB_SIZE)}
    requests = [request(PROMPT, 12, **whole, **options) for options in everyone]
    neighbours = [request(PROMPT, 12, return_logprob=False), request([1], 9, token_ids_logprob=[5])]
    answers = ask_together(server, requests + neighbours)
    for answer, options in zip(answers, everyone, strict=False):
        sampling.check_adjusted(oracle, answer, options)
        assert answer.ids == ask(server, PROMPT, 12, **options).ids
        assert sum(map(len, answer.top)) == 12 * options["top_logprobs_num"]
    assert answers[-2].ids == answers[0].ids
    assert [len(row) for row in answers[-1].requested] == [1] * 9


def test_each_sample_is_penalised_for_its_own_tokens_even_after_preemption(serve, oracle):
    options = {**sampling.ADJUSTMENTS["all"], "temperature": 1.0}
    asked = request(PROMPT, 30, n=4, token_ids_logprob=range(VOCAB_SIZE), **options)
    with serve(max_total_tokens=64, page_size=4) as server:
        answers = ask_together(server, [asked])
        assert server.worker.engine.load.preemptions > 0
    assert len({tuple(answer.ids) for answer in answers}) == 4
    for answer in answers:
        sampling.check_adjusted(oracle, answer, options)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("stop", [EOS_ID, 7])
def test_no_bias_ends_a_sample_before_min_new_tokens(server, stop, temperature):
    options = {"ignore_eos": False, "stop_token_ids": [7], "logit_bias": {stop: FLOAT32_MAX}}
    answer = ask(server, PROMPT, 20, min_new_tokens=5, temperature=temperature, **options)
    assert (answer.ids[5:], answer.finish_reason) == ([stop], "stop")


def test_logprobs_come_after_temperature_and_before_truncation(server, oracle):
    options = {"temperature": 0.5, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "top_logprobs_num": 5}
    answer = ask(server, PROMPT, 1, **options)
    expected = (oracle.logits(PROMPT)[-1] / 0.5).log_softmax(0).topk(5)
    assert list(answer.top[0]) == expected.indices.tolist()
    assert largest_error(list(answer.top[0].values()), expected.values) < 1e-4
    assert largest_error(answer.logprobs, expected.values[:1]) < 1e-5


def test_prompt_logprobs_ignore_the_sampling_options(server, oracle):
    options = {**sampling.ADJUSTMENTS["all"], "temperature": 0.5, "top_k": 2}
    answer = ask(server, PROMPT, 5, logprob_start_len=0, **options)
    assert largest_error(answer.prompt_logprobs, oracle.scores(PROMPT)) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.01, "top_p": 0.3},
        {"temperature": 2e-6},
        {"temperature": FLOAT32_MAX, "min_new_tokens": 8},
        {"temperature": 1, "top_p": 1e-45, "min_p": 1},
        {"temperature": 0.01, "repetition_penalty": 1e-45},
        {"temperature": 0.01, "logit_bias": {1: FLOAT32_MAX, 2: -FLOAT32_MAX}},
        {"repetition_penalty": 1e-45, "logit_bias": dict.fromkeys(range(99), FLOAT32_MAX)},
        {"temperature": 0.5, "logit_bias": dict.fromkeys(range(VOCAB_SIZE), -FLOAT32_MAX)},
    ],
    ids=lambda options: "-".join(options),
)
def test_extreme_options_still_give_a_distribution(server, options):
    whole = {"token_ids_logprob": range(VOCAB_SIZE), "top_logprobs_num": 5}
    answer = ask(server, PROMPT, 8, **whole, **options)
    assert len(answer.ids) == 8
    assert all(map(math.isfinite, answer.logprobs))
    for top, row in zip(answer.top, answer.requested, strict=True):
        values = [value for _, value in row]
        assert sum(map(math.exp, values)) == pytest.approx(1, abs=1e-4)
        assert list(top.values()) == sorted(values, reverse=True)[:5]


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.shows("token_ids_logprob")
def test_requested_logprobs_come_in_request_order(server, oracle, tokens):
    wanted = [258, 0, 65, 0]
    answer = ask(server, PROMPT, tokens, token_ids_logprob=wanted, top_logprobs_num=2)
    rows = max(tokens, 1)  # With no output, the row is for the token that would come next.
    expected = oracle.logprobs(PROMPT + answer.ids)[len(PROMPT) - 1 :][:rows, wanted]
    assert [[id_ for id_, _ in row] for row in answer.requested] == [wanted] * rows
    assert largest_error([[v for _, v in row] for row in answer.requested], expected) < TOLERANCE


def test_seeded_samples_differ_from_each_other_and_repeat(server):
    def samples(seed, n=8):
        answers = ask_together(server, [request(PROMPT, 16, n=n, temperature=1.0, seed=seed)])
        return [tuple(answer.ids) for answer in answers]

    first = samples(7)
    assert len(set(first)) == 8
    assert samples(7) == first
    assert samples(7, n=3) == first[:3]
    assert set(samples(8)).isdisjoint(first)


def test_successive_draws_are_independent(server):
    coin = {"temperature": 1e6, "logit_bias": {0: 1e9, 1: 1e9}, "return_logprob": False}
    answers = ask_together(server, [request(PROMPT, 32, n=64, **coin)])
    pairs = Counter(tuple(a.ids[at : at + 2]) for a in answers for at in range(0, 32, 2))
    assert sampling.p_value(pairs, dict.fromkeys(product((0, 1), repeat=2), 0.25)) > 1e-4
