"""Rules, the journal, access and metrics work for this protocol as for every other."""

import urllib.request

import grpc
import pytest
import trustme

from sglang_ref_server.testing import Server
from sglang_scheduler.errors import ServerError
from sglang_scheduler.script import Rule
from tests.support.vllm_native import connect, failure, ids_of, served


def test_rules_match_text_and_ids_and_the_journal_has_each_call(sim):
    sim.admin.script(Rule(prompt="Hello world", text="abc", chunks=[2]))
    assert [each.outputs.text for each in sim.stream(request_id="ids")] == ["", "ab", "c", ""]
    assert sim.generate("Hello world", request_id="text").outputs.text == "abc"
    failure(sim.generate, request_id="bad", num_sequences=2)
    calls = list(sim.admin.journal)
    assert [(each.request_id, each.prompt, each.outcome) for each in calls] == [
        ("ids", "Hello world", "finished"),
        ("text", "Hello world", "finished"),
        ("bad", "Hello world", "error"),
    ]
    assert calls[2].request["sampling"] == {"num_sequences": 2}


def test_a_rule_can_fail_or_cut_a_call_but_not_inside_a_message(sim):
    sim.admin.script(Rule(status="UNAVAILABLE", fail_after_tokens=2, message="gone"))
    seen = []
    assert failure(seen.extend, sim.stream()) == failure(sim.generate) == "UNAVAILABLE gone"
    assert len(ids_of(seen)) == 2
    sim.admin.script(Rule(cut_after_tokens=2))
    assert not list(sim.stream())[-1].outputs.HasField("finish_info")
    assert failure(sim.generate).startswith("INTERNAL a rule gave this call 0 replies")
    with pytest.raises(ServerError, match="error cannot be sent under --protocol vllm-native"):
        sim.admin.script(Rule(error=500))


def test_only_the_plain_stand_in_sends_the_trailer_of_versions(sim, exact):
    for worker, trailers in ((sim, {"weight-versions": "default"}), (exact, {})):
        list(stream := worker.stream())
        assert dict(stream.trailing_metadata()) == trailers


def test_tls_and_the_key_guard_both_services(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with (
        served(tls_cert=str(pem), tls_key=str(pem), api_key="key") as plain,
        grpc.secure_channel(plain.server.address, credentials) as channel,
    ):
        stranger, owner = (
            connect(channel),
            connect(channel, metadata=[("authorization", "Bearer key")]),
        )
        assert failure(plain.generate).startswith("UNAVAILABLE")
        for call in (stranger.generate, stranger.control.GetServerInfo):
            assert failure(call).startswith("UNAUTHENTICATED")
        assert owner.generate().outputs.num_tokens and owner.control.GetServerInfo().max_model_len


def test_metrics_count_its_requests():
    with served(enable_metrics=True, metrics_port=0) as worker:
        worker.generate()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{worker.server.metrics_port}/metrics") as page:
            lines = page.read().decode().splitlines()
    (line,) = (each for each in lines if "generation_tokens_total" in each and each[0] != "#")
    assert float(line.split()[-1]) == 6


def test_the_test_server_takes_the_protocol():
    with Server(protocol="vllm-native", exact_quirks=True) as server:
        server.script(Rule(text="pong"))
        assert server.client().generate("ping").completions[0].text == "pong"
        assert server.journal[0].request["text"] == "ping"
