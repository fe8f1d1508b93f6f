"""Steps that between them take every branch of the runner and the sampler."""

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.engine.request import Logprobs, Sampling
from sglang_ref_server.engine.runner import Pick, Span, StepPlan
from sglang_ref_server.model.build import select_loader

GREEDY = Sampling(temperature=0)
TRUNCATED = Sampling(temperature=0.8, top_k=5, top_p=0.9, min_p=0.01)
ADJUSTED = Sampling(frequency_penalty=0.5, repetition_penalty=1.2, logit_bias={4: 2.0})
PICKS_PER_PASS = 4


def load_model(folder, **flags):
    sizes = {"max_total_tokens": 128, "max_running_requests": 4, "context_length": 32}
    config = ServerConfig(model_path="", **sizes | flags)
    return select_loader(folder, config, lambda _: None).load(folder, folder)


def _pick(position, sampling, logprobs=None, **fields):
    return Pick(position=position, sampling=sampling, logprobs=logprobs, uniform=0.4, **fields)


def _decode(*picks):
    return StepPlan([Span([9], 0, [page], [pick]) for page, pick in enumerate(picks)], [])


_SCORED = [_pick(at, GREEDY, Logprobs(top=2, token_ids=(1, 2)), given=3) for at in range(9)]
PLANS = {
    "greedy": _decode(_pick(0, GREEDY)),
    "drawn": _decode(_pick(0, TRUNCATED, Logprobs(top=5)), _pick(0, TRUNCATED)),
    "mixed": _decode(
        _pick(0, GREEDY, banned={1, 2}),
        _pick(0, TRUNCATED),
        _pick(0, ADJUSTED, Logprobs(token_ids=(7,)), counts={5: 2}),
    ),
    "scored in passes": StepPlan(
        [Span([3] * 10, 0, [0], [*_SCORED, _pick(9, TRUNCATED)]), Span([3, 4], 0, [1], [])],
        [(2, 3)],
    ),
}
