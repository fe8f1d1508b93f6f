"""Scripted logprobs, vectors and load, as callers of each protocol and of HTTP see them."""

import contextlib
import math
import re

import grpc
import httpx2
import pytest

from sglang_scheduler import AdminClient, Rule, SchedulerClient
from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc
from tests.support.servers import serve

VOCABULARY = 259
LOAD = {"running": 300, "waiting": 40, "waiting_tokens": 9, "token_usage": 0.9, "tokens_per_s": 2.5}
thorough = pytest.mark.thorough


@contextlib.contextmanager
def served(**flags):
    with (
        serve("sim", enable_admin=True, http_port=0, **flags) as server,
        AdminClient(server.address) as admin,
        SchedulerClient(server.address) as client,
        httpx2.Client(base_url=server.http_url, trust_env=False) as http,
    ):
        yield server, admin, client, http


@pytest.fixture(scope="module")
def shared():
    with served(enable_metrics=True, metrics_port=0) as parts:
        yield parts


def test_each_samples_logprobs_repeat_across_its_chunks(shared):
    _, admin, client, http = shared
    admin.script(Rule(text="abc", chunks=[3], logprobs=[[-0.5, -1, -2], [0]]))
    result = client.stream("hi", n=3, logprobs=True).result()
    found = [[token.logprob for token in each.logprobs] for each in result.completions]
    assert found == [[-0.5, -1, -2, -0.5], [0] * 4, [-0.5, -1, -2, -0.5]]
    assert client.generate("hi").completions[0].text == "abc"
    body = {"model": "sim", "prompt": "hi", "logprobs": 2}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == [-0.5, -1, -2, -0.5]


@pytest.mark.parametrize(("logprob", "place"), [(0, 0), (-0.25, 0), (-20, VOCABULARY - 1)])
def test_the_models_own_tokens_get_a_true_distribution(shared, logprob, place):
    _, admin, client, _ = shared
    admin.script(Rule(logprobs=logprob))
    options = {"top_logprobs": VOCABULARY, "token_ids_logprob": [3, 258], "max_new_tokens": 1}
    (token,) = client.generate("hi", logprobs=True, **options).completions[0].logprobs
    assert list(token.top.items())[place] == (token.token_id, logprob)
    assert sum(map(math.exp, token.top.values())) == pytest.approx(1, abs=1e-5)
    assert token.requested == {3: token.top[3], 258: token.top[258]}


@thorough
@pytest.mark.parametrize("protocol", ["vllm", "vllm-native", "sglang-api-v1", "sglang-0.5.6"])
def test_logprobs_under_other_protocols(protocol):
    with served(protocol=protocol) as (_, admin, client, _):
        admin.script(Rule(text="a", logprobs=[-0.5, -1]))
        (reply,) = client.generate("hi", logprobs=True, top_logprobs=2).completions
    assert [(each.logprob, list(each.top)) for each in reply.logprobs] == [
        (-0.5, [97, 98]),
        (-1, [258, 0]),
    ]


@pytest.mark.parametrize("protocol", ["sglang", pytest.param("vllm", marks=thorough)])
def test_a_vector_goes_only_to_the_embed_calls_that_meet_its_rule(protocol):
    with served(protocol=protocol, is_embedding=True) as (_, admin, client, http):
        own = client.embed("dog")
        admin.script(Rule(logprobs=-1), Rule(prompt="cat", embedding=[3, -4, 0.5]))
        assert [client.embed(each) for each in ("cat", "dog")] == [[3, -4, 0.5], own]
        answer = http.post("/v1/embeddings", json={"model": "sim", "input": "cat"}).json()
        assert answer["data"][0]["embedding"] == [3, -4, 0.5]
        assert [call.rule for call in admin.journal.wait_for(4)] == [None, 1, None, 1]


def test_every_report_shows_a_scripted_load_but_the_state_stays_true(shared):
    server, admin, client, http = shared
    admin.reset()
    admin.script(Rule(load=LOAD), Rule(embedding=[1]), Rule(text="served"))
    assert client.generate("hi").completions[0].text == "served"
    (load,), (over_http,) = client.loads(), http.get("/v1/loads").json()["loads"]
    used = int(0.9 * load.max_total_num_tokens)
    expected = {
        "num_running_reqs": 300,
        "num_waiting_reqs": 40,
        "num_waiting_uncached_tokens": 9,
        "token_usage": 0.9,
        "num_used_tokens": used,
        "gen_throughput": 2.5,
        "utilization": 1,
    }
    assert {key: getattr(load, key) for key in expected} == expected
    assert {key: over_http[key] for key in expected} == expected
    assert (load.num_total_reqs, over_http["queues"]["waiting"]) == (340, 40)
    assert client.server_info().active_requests == 340

    gauges = dict(re.findall(r"^sglang:(\w+)\{.*\} (\S+)$", http.get("/metrics").text, re.M))
    names = "num_running_reqs", "num_queue_reqs", "token_usage", "num_used_tokens", "gen_throughput"
    assert [float(gauges[name]) for name in names] == [300, 40, 0.9, used, 2.5]

    with grpc.insecure_channel(server.address) as channel:
        wanted = common_pb2.SubscribeKvEventsRequest(load_records_before_first_batch=True)
        pushed = next(rpc.SglangSchedulerStub(channel).SubscribeKvEvents(wanted, timeout=60)).load
    assert (pushed.running_requests, pushed.waiting_requests) == (300, 40)
    state = admin.state()
    assert (state.running, state.waiting, state.used_pages) == (0, 0, 0)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"protocol": "vllm"}, marks=thorough),
        pytest.param({"protocol": "sglang-smg", "exact_quirks": True}, marks=thorough),
    ],
)
def test_a_load_holds_from_its_rules_call_until_another_or_a_new_script(flags):
    def after(prompt):
        client.generate(prompt, max_new_tokens=1)
        return client.loads()[0].num_waiting_reqs

    with served(**flags) as (_, admin, client, _):
        admin.script(Rule(prompt="a", load={"waiting": 7}), Rule(prompt="b", load={"running": 1}))
        assert list(map(after, "xaxba")) == [0, 7, 7, 0, 7]
        admin.script()
        assert after("a") == 0
