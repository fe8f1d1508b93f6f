"""SGLang's sampler, written out token by token, and checks of a server against it."""

import itertools
import math
from collections import Counter

import torch

from sglang_ref_server.engine.request import Sampling
from tests.support.answers import ask, ask_together, request
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.parity import TIE

PROMPT = list(b"Hello world")
DISTRIBUTIONS = {
    # What is asked for, and a near miss that the same draws must rule out.
    "plain": ({"temperature": 1.0}, {"temperature": 1.1}),
    "cold": ({"temperature": 0.6}, {"temperature": 0.66}),
    "hot": ({"temperature": 1.5}, {"temperature": 1.25}),
    "top_k": ({"top_k": 5}, {"top_k": 6}),
    "top_p": ({"top_p": 0.6}, {"top_p": 0.65}),
    "min_p": ({"min_p": 0.2}, {"min_p": 0.15}),
    "top_k-first": ({"temperature": 0.8, "top_k": 4, "top_p": 0.9, "min_p": 0.01}, {"top_k": 5}),
    "top_p-first": ({"temperature": 1.3, "top_k": 40, "top_p": 0.4, "min_p": 0.01}, {"top_p": 0.5}),
    "min_p-first": ({"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.2}, {"min_p": 0.1}),
}
ADJUSTMENTS = {
    "frequency": {"frequency_penalty": 0.7},
    "negative-frequency": {"frequency_penalty": -0.5},
    "presence": {"presence_penalty": 1.5},
    "negative-presence": {"presence_penalty": -2.0},
    "repetition": {"repetition_penalty": 1.7},
    "repetition-below-one": {"repetition_penalty": 0.6},
    "bias": {"logit_bias": {0: 4.0, 65: -3.5, 258: 2.25}},
    "minimum-length": {"min_new_tokens": 9, "stop_token_ids": [7], "logit_bias": {7: 3.0}},
    # Biased tokens get repeated and then penalised below zero, so every order gives its own result.
    "all": {
        "frequency_penalty": 0.4,
        "presence_penalty": 0.9,
        "repetition_penalty": 1.5,
        "logit_bias": {7: 5.0, 65: 9.0, 66: 8.0},
        "min_new_tokens": 5,
        "stop_token_ids": [7],
    },
}
_SAMPLES, _SEEDS = 128, 32
_SIGNIFICANCE = 1e-4
_EOS = 258


def distribution(logits, temperature=1.0, top_k=math.inf, top_p=1.0, min_p=0.0):
    """The probability of each token that can be drawn."""
    ranked = sorted(enumerate((logits / temperature).softmax(0).tolist()), key=lambda x: -x[1])
    kept, mass_before = {}, 0.0
    for rank, (token, probability) in enumerate(ranked):
        if rank < top_k and mass_before <= top_p and probability >= min_p * ranked[0][1]:
            kept[token] = probability
        mass_before += probability
    total = sum(kept.values())
    return {token: probability / total for token, probability in kept.items()}


def p_value(counts, probabilities):
    """Pearson's test, with rare tokens pooled until each class expects 50 draws."""
    if not counts.keys() <= probabilities.keys():
        return 0.0
    classes, draws = [[0, 0.0]], sum(counts.values())
    for token in sorted(probabilities, key=probabilities.get):
        if classes[-1][1] >= 50:
            classes.append([0, 0.0])
        classes[-1][0] += counts[token]
        classes[-1][1] += probabilities[token] * draws
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in classes)
    halves = torch.tensor([len(classes) - 1, statistic], dtype=torch.float64) / 2
    return torch.special.gammaincc(*halves).item()


def first_tokens(server, **options):
    options = {"temperature": 1.0, "n": _SAMPLES, "return_logprob": False, **options}
    requests = [request(PROMPT, 1, seed=seed, **options) for seed in range(_SEEDS)]
    counts = Counter(answer.ids[0] for answer in ask_together(server, requests))
    assert counts.total() == _SAMPLES * _SEEDS
    return counts


def check_frequencies(server, oracle, name):
    options, near_miss = DISTRIBUTIONS[name]
    counts, logits = first_tokens(server, **options), oracle.logits(PROMPT)[-1]
    assert p_value(counts, distribution(logits, **options)) > _SIGNIFICANCE
    assert p_value(counts, distribution(logits, **options | near_miss)) < _SIGNIFICANCE


def adjusted(logits, output, options):
    """The logits for the token after `output`. The prompt's tokens are never penalised."""
    logits = logits.tolist()
    for token, count in Counter(output).items():
        logits[token] -= options.get("frequency_penalty", 0) * count
        logits[token] -= options.get("presence_penalty", 0)
        repetition = options.get("repetition_penalty", 1)
        logits[token] *= repetition if logits[token] < 0 else 1 / repetition
    if len(output) < options.get("min_new_tokens", 0):
        for token in (_EOS, *options.get("stop_token_ids", ())):
            logits[token] = -math.inf
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    return torch.tensor(logits, dtype=torch.float64)


def check_adjusted(oracle, answer, options):
    """`answer` was asked for the logprob of every token in the vocabulary."""
    rows = oracle.logits(answer.prompt + answer.ids)[len(answer.prompt) - 1 : -1]
    temperature = options.get("temperature", 0)
    logits = torch.stack([adjusted(row, answer.ids[:i], options) for i, row in enumerate(rows)])
    expected = (logits / (temperature or 1)).log_softmax(dim=1)
    chosen = expected[range(len(expected)), answer.ids]
    found = [[value for _, value in row] for row in answer.requested]
    assert largest_error(found, expected) < TOLERANCE
    assert largest_error(answer.logprobs, chosen) < TOLERANCE
    assert temperature or largest_error(chosen, expected.amax(dim=1)) <= TIE


def check_adjustment(server, oracle, name, temperature):
    options = {**ADJUSTMENTS[name], "temperature": temperature}
    everything = range(oracle.model.config.vocab_size)
    answer = ask(server, PROMPT, 48, token_ids_logprob=everything, **options)
    if options.keys() & {"frequency_penalty", "presence_penalty"}:
        assert len(set(answer.ids[:-1])) < 47, "with no repeat, the two penalties look alike"
    check_adjusted(oracle, answer, options)


def check_draws(ops, chance, vocab):
    """The draw op gives the first kept token, the last, and one between them."""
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
    logprobs = ops.log_softmax(torch.stack(logits).to(ops.device), [1.0] * len(rows))
    assert tuple(ops.draw(logprobs, sampling, uniforms).tolist()) == expected
