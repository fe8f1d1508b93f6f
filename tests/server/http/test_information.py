"""The routes that report, and those that tokenize, flush and abort."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from sglang_ref_server.worker import limits
from sglang_scheduler import Rule, SchedulerClient
from tests.support.http import get, post
from tests.support.servers import eventually, serve

PROBES = ("/health", "/health_generate", "/ping", "/ready")
PROMPT = list(range(10, 60))


@pytest.fixture
def client(sim):
    with SchedulerClient(sim.address) as client:
        yield client


def load_of(server, query=""):
    (load,) = get(server, f"/v1/loads{query}").ok()["loads"]
    return load


def test_a_paused_worker_is_healthy_but_not_ready(sim):
    assert [get(sim, path).status for path in PROBES] == [200] * 4
    sim.admin.pause("in_place")
    assert [get(sim, path).status for path in PROBES] == [200, 200, 200, 503]


def test_a_rule_makes_every_probe_fail(sim, client):
    sim.admin.script(Rule(unhealthy=True))
    client.generate(PROMPT, max_new_tokens=1)
    assert [get(sim, path).status for path in PROBES] == [503] * 4


def test_the_model_is_described_as_over_grpc(sim, client):
    info, expected = get(sim, "/model_info").ok(), client.model_info()
    assert get(sim, "/get_model_info").ok() == info
    for name in ("model_path", "tokenizer_path", "is_generation", "weight_version"):
        assert info[name] == getattr(expected, name)
    (card,) = get(sim, "/v1/models").ok()["data"]
    assert (card["id"], card["max_model_len"]) == ("sim", sim.deployment.context_length)
    assert get(sim, "/v1/models/sim").ok() == card
    missing = get(sim, "/v1/models/an/other")
    assert (missing.status, missing.json()["error"]["code"]) == (404, "model_not_found")


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
def test_the_server_reports_its_ports_and_its_room(sim, path):
    info = get(sim, path).ok()
    assert sim.http_url.endswith(f":{info['port']}")
    assert sim.address.endswith(f":{info['grpc_port']}")
    room = info["internal_states"][0]["memory_usage"]["token_capacity"]
    assert room == info["max_total_num_tokens"] == sim.deployment.capacity.tokens


def test_loads_count_a_waiting_request_until_it_is_aborted(sim, client):
    sim.admin.pause("in_place")
    with client.stream(PROMPT, request_id="one") as stream:
        eventually(lambda: load_of(sim)["num_waiting_reqs"] == 1)
        assert load_of(sim)["num_total_tokens"] == len(PROMPT)
        for other in ({"rid": "on"}, {"rid": ""}, {}):
            assert post(sim, "/abort_request", other).status == 200
        assert load_of(sim)["queues"]["waiting"] == 1
        assert post(sim, "/abort_request", {"rid": "one"}).status == 200
        assert stream.result().completions[0].finish_reason == "abort"


def test_all_requests_can_be_aborted(sim, client):
    sim.admin.script(Rule(stall_after_tokens=1))
    with client.stream(PROMPT) as stream:
        next(stream)
        assert post(sim, "/abort_request", {"abort_all": True}).status == 200
        assert stream.result().completions[0].finish_reason == "abort"


def test_a_flush_empties_the_prefix_cache(sim, client):
    def cached():
        return client.generate(PROMPT, max_new_tokens=1).usage.cached_tokens

    assert (cached(), cached()) == (0, 48)
    assert post(sim, "/flush_cache").text.startswith("Cache flushed")
    assert cached() == 0


def test_a_flush_fails_while_a_request_runs(sim, client):
    sim.admin.set_state(step_delay_s=0.01)
    with client.stream(PROMPT, max_new_tokens=1000, ignore_eos=True) as stream:
        next(stream)
        sim.admin.pause("in_place")
        assert get(sim, "/flush_cache?timeout=0.01").status == 400


def test_loads_follow_their_query(sim):
    assert {"memory", "queues", "disaggregation"} <= load_of(sim).keys()
    assert {"memory", "queues"} & load_of(sim, "?include=core,+queues").keys() == {"queues"}
    assert get(sim, "/v1/loads?dp_rank=1").ok()["loads"] == []
    text = get(sim, "/v1/loads?format=prometheus").text
    gauges = {each.name: each.samples[0].value for each in text_string_to_metric_families(text)}
    assert gauges["sglang_memory_token_capacity"] == sim.deployment.capacity.tokens


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/loads?include=x", "/v1/loads?dp_rank=x", "/v1/loads?format=x"),
        *("/flush_cache?timeout=-1", "/flush_cache?timeout=nan"),
    ],
)
def test_a_bad_query_is_named(sim, path):
    reply = get(sim, path)
    assert (reply.status, reply.message.partition(":")[0]) == (
        400,
        path.split("?")[1].split("=")[0],
    )


def test_metrics_are_those_of_their_own_port(sim):
    assert "--enable-metrics" in get(sim, "/metrics").message
    with serve("sim", http_port=0, enable_metrics=True, metrics_port=0, api_key="k") as server:
        own = get(f"http://127.0.0.1:{server.metrics_port}", "/metrics").text
        assert "sglang:num_running_reqs" in own
        assert get(server, "/metrics").text == get(server, "/metrics/").text == own


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_text_is_tokenized_as_by_the_library(sim, prefix):
    library = Tokenizer.from_file(str(sim.deployment.tokenizer_folder / "tokenizer.json"))
    texts = ["héllo, wörld", ""]
    rows = [library.encode(text).ids for text in texts]
    one = post(sim, f"{prefix}/tokenize", {"prompt": texts[0]}).ok()
    assert (one["tokens"], one["count"]) == (rows[0], len(rows[0]))
    both = post(sim, f"{prefix}/tokenize", {"prompt": texts}).ok()
    assert (both["tokens"], both["count"]) == (rows, list(map(len, rows)))
    assert post(sim, f"{prefix}/detokenize", {"tokens": rows}).ok() == {"text": texts}
    assert post(sim, f"{prefix}/detokenize", {"tokens": []}).ok() == {"text": ""}
    special = {"tokens": sim.deployment.metadata.eos_token_ids[:1]}
    assert post(sim, f"{prefix}/detokenize", special).ok() == {"text": ""}
    kept = post(sim, f"{prefix}/detokenize", special | {"skip_special_tokens": False}).ok()
    assert kept == {"text": library.id_to_token(special["tokens"][0])}


@pytest.mark.parametrize("ids", [[-1], [10**9], [10**400], [[1], 2], [1.5], "1"])
def test_ids_outside_the_vocabulary_are_refused(sim, ids):
    reply = post(sim, "/detokenize", {"tokens": ids})
    assert reply.status == 400 and reply.message.startswith("tokens")


@pytest.mark.parametrize(
    ("path", "field", "item"), [("/tokenize", "prompt", ""), ("/detokenize", "tokens", [])]
)
def test_a_batch_of_texts_has_a_limit(sim, monkeypatch, path, field, item):
    monkeypatch.setattr(limits, "TOKENIZED_TEXTS", 3)
    assert post(sim, path, {field: [item] * 3}).status == 200
    assert post(sim, path, {field: [item] * 4}).message.endswith("but the limit is 3")
