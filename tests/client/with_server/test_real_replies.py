"""What a caller gets from a real model at the edges: refusals, infinities and batches."""

import json
import math

import pytest
from grpc import StatusCode

from sglang_scheduler import SchedulerClient, ServerError
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import connect, pb


def test_a_refusal_is_sent_once_and_the_next_call_works(sglang_server):
    with SchedulerClient(sglang_server.address) as client:  # With its retries on.
        for _ in range(6):
            with pytest.raises(ServerError, match="input_ids") as refused:
                client.generate([2**30])
            assert refused.value.code == StatusCode.INVALID_ARGUMENT
        client.generate([1], max_new_tokens=1)
    outcomes = [call.outcome for call in sglang_server.journal.wait_for(7)]
    assert outcomes == ["error"] * 6 + ["finished"]


@pytest.mark.parametrize(
    ("options", "infinite"), [({"temperature": 0.01, "top_p": 0.3}, 0), ({"regex": "a"}, 4)]
)
def test_narrow_logprobs_reach_strict_json(client, options, infinite):
    result = client.generate("Hello world", max_new_tokens=1, top_logprobs=5, **options)
    values = list(result.completions[0].logprobs[0].top.values())
    assert list(map(math.isfinite, values)) == [True] * (5 - infinite) + [False] * infinite
    assert values.count(-math.inf) == infinite
    exported = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert len(exported["completions"][0]["logprobs"][0]["top"]) == 5


@pytest.mark.slow
def test_a_vector_is_the_same_alone_and_beside_a_longer_input():
    def embed(name, ids):
        return stub.Embed.future(pb.EmbedRequest(request_id=name, tokenized={"input_ids": ids}))

    short, long = [101, 7592, 2088, 102], [101, *range(2000, 2048), 102]
    with serve("sentence-transformers/all-MiniLM-L6-v2") as server, connect(server.address) as stub:
        alone = embed("alone", short).result()
        with engine_held(server):
            calls = [embed("long", long), embed("short", short)]
            eventually(lambda: server.worker.engine.open_requests == 2)
        _, beside = (call.result() for call in calls)
    assert len(alone.embedding) == alone.embedding_dim == 384
    assert list(beside.embedding) == pytest.approx(list(alone.embedding), abs=1e-5)
