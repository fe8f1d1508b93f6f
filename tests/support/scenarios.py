"""The ways in which the engine can come to compute a prompt. None may change its answer.

Each takes `start(**flags)`, which serves a model, and returns greedy answers with logprobs.
"""

from tests.support.answers import ask, ask_together, request

_TOP = 3


def alone(start, prompts, tokens):
    with start(disable_radix_cache=True) as server:
        return [answer for prompt in prompts for answer in _scored(server, [prompt], tokens)]


def in_a_batch(start, prompts, tokens):
    with start() as server:
        return _scored(server, prompts, tokens)


def from_a_warm_cache(start, prompts, tokens):
    page_size = 3
    with start(page_size=page_size) as server:
        ask_together(server, [request(prompt, 1) for prompt in prompts])
        # The cache is used only up to the first scored position, so half of them score nothing.
        starts = [len(prompt) // 2 if index % 2 else -1 for index, prompt in enumerate(prompts)]
        answers = _scored(server, prompts, tokens, starts)
    for answer, scored_from in zip(answers, starts, strict=True):
        reusable = scored_from % len(answer.prompt)
        assert 0 < reusable - reusable % page_size <= answer.cached_tokens <= reusable
    return answers


def with_chunked_prefill(start, prompts, tokens):
    chunk = 7
    assert max(map(len, prompts)) > 3 * chunk
    with start(chunked_prefill_size=chunk, page_size=5) as server:
        return _scored(server, prompts, tokens)


def after_preemption(start, prompts, tokens):
    # Room for every prompt, but for only one output.
    with start(max_total_tokens=sum(map(len, prompts)) + tokens, page_size=2) as server:
        answers = _scored(server, prompts, tokens)
        assert server.worker.engine.load.preemptions > 0
    return answers


SCENARIOS = [alone, in_a_batch, from_a_warm_cache, with_chunked_prefill, after_preemption]


def decoded_batched_and_rescored(start, prompts, tokens=300):
    """The first prompt's answer alone and beside the others, then that answer as a prompt."""
    with start(disable_radix_cache=True) as server:
        single = ask(server, prompts[0], tokens)
        # The neighbours leave one by one, so the batch passes through every size.
        lengths = [tokens - index * tokens // len(prompts) for index in range(len(prompts))]
        batched = ask_together(server, list(map(request, prompts, lengths)))[0]
        scoring = {"logprob_start_len": len(single.prompt) - 1, "top_logprobs_num": 1}
        rescored = ask(server, single.prompt + single.ids, 0, **scoring)
    assert len(single.ids) == tokens
    return single, batched, rescored


def _scored(server, prompts, tokens, starts=None):
    starts = starts or [0] * len(prompts)
    requests = [
        request(prompt, tokens, logprob_start_len=first, top_logprobs_num=_TOP)
        for prompt, first in zip(prompts, starts, strict=True)
    ]
    answers = ask_together(server, requests)
    for answer, first in zip(answers, starts, strict=True):
        scored = 0 if first < 0 else len(answer.prompt) - first - 1
        assert len(answer.ids) == len(answer.logprobs) == tokens
        assert len(answer.prompt_logprobs) == scored
        assert [len(row) for row in answer.top] == [_TOP] * (scored + tokens)
    return answers
