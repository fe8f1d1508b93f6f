"""Seeded picks with every kind of sampling option."""

import math

from sglang_ref_server.engine.request import Logprobs, Sampling
from sglang_ref_server.engine.runner import Pick

VOCAB = 259


def random_pick(chance):
    def maybe(value, otherwise):
        return value if chance.random() < 0.4 else otherwise

    ids = chance.sample(range(VOCAB), 12)
    flags = {name: maybe(True, False) for name in ("bias_first", "renormalises")}
    sampling = Sampling(
        temperature=chance.choice([0, 0.3, 1, 1.7]),
        top_k=maybe(chance.randrange(1, 40), None),
        top_p=maybe(chance.random(), 1),
        min_p=maybe(chance.random() / 4, 0),
        frequency_penalty=maybe(chance.uniform(-2, 2), 0),
        presence_penalty=maybe(chance.uniform(-2, 2), 0),
        repetition_penalty=maybe(chance.uniform(0.2, 2), 1),
        logit_bias=maybe({ids[0]: 6, ids[1]: -math.inf, ids[2]: -3}, {}),
        **flags,
    )
    return Pick(
        position=0,
        sampling=sampling,
        logprobs=maybe(Logprobs(top=4, token_ids=tuple(ids[:3]), raw=maybe(True, False)), None),
        uniform=chance.random(),
        counts={id_: chance.randrange(3) for id_ in ids} if sampling.penalises else None,
        banned=maybe(ids[3:5], ()),
        process=maybe(lambda logits: logits * 2, None),
        allowed=maybe(maybe(bytes(36), chance.randbytes(36)), None),
    )
