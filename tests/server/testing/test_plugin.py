"""The fixtures, in a user's own run of pytest, and the examples of docs/guides/testing.md."""

import dataclasses
import re

import pytest
import trustme

from sglang_scheduler import Call, Rule
from tests.support import user_project

pytestmark = pytest.mark.thorough

UNTIDY_TESTS = """
import pytest
from sglang_ref_server.testing import Rule
from sglang_scheduler import SchedulerClient, ServerError

PROMPT = "long enough to fill some pages of the prefix cache"
left = {}

def test_leaves_a_mess(sglang_server):
    left.update(pid=sglang_server.pid, client=sglang_server.client())
    left["client"].generate(PROMPT, max_new_tokens=1)
    sglang_server.script(Rule(unhealthy=True), Rule(stall_after_tokens=0))
    left["own"] = SchedulerClient(sglang_server.address)
    left["stream"] = left["own"].stream("hi")
    sglang_server.journal.wait_for(1, "stalled")

def test_finds_the_same_process_clean(sglang_server):
    assert sglang_server.pid == left["pid"]
    assert list(sglang_server.journal) == []
    with left["own"]:
        assert left["stream"].result().completions[0].finish_reason == "abort"
    with pytest.raises(ServerError, match="closed"):
        left["client"].health()
    client = sglang_server.client()
    assert client.health()
    assert client.generate(PROMPT, max_new_tokens=1).usage.cached_tokens == 0
    sglang_server.kill()
    with pytest.raises(ServerError, match="UNAVAILABLE"):
        client.health()

def test_finds_a_new_process(sglang_server):
    assert sglang_server.pid != left["pid"] and sglang_server.client().health()

def test_fails(sglang_server, sglang_server_factory):
    sglang_server.client().generate("my " + "prompt", max_new_tokens=1)
    left["made"] = sglang_server_factory()
    left["stopped"] = sglang_server_factory()
    left["stopped"].stop()
    assert False

def test_the_factory_has_stopped_its_server():
    assert not left["made"].is_running
"""


def test_each_test_starts_clean_and_a_failure_shows_the_log_and_the_journal(tmp_path):
    report = user_project.run_pytest(user_project.write(tmp_path, UNTIDY_TESTS))
    assert "1 failed, 4 passed" in report
    assert re.search(r"sglang-ref-server log, .*\n.*draining", report)
    assert re.search(r"sglang-ref-server journal, .*\n1\. Generate .*'my prompt'", report)


def test_a_server_that_its_own_clients_cannot_reach_spoils_no_report(tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    test = f"""
def test_fails(sglang_server_factory):
    sglang_server_factory(tls_cert={str(pem)!r}, tls_key={str(pem)!r})
    assert False
"""
    report = user_project.run_pytest(user_project.write(tmp_path, test))
    assert "1 failed" in report and "INTERNALERROR" not in report


def test_the_pages_examples_pass(tmp_path):
    tests = "\n".join(user_project.blocks("python"))
    report = user_project.run_pytest(user_project.write(tmp_path, tests))
    assert f"\n{tests.count('def test_')} passed in" in report


def test_the_pages_script_file_is_obeyed(sglang_server_factory, tmp_path):
    (script,) = user_project.blocks("json")
    (tmp_path / "script.json").write_text(script)
    client = sglang_server_factory(script=tmp_path / "script.json", enable_admin=False).client()
    assert client.generate("And the weather?").completions[0].text == "Sunny."


def test_a_stand_in_can_have_its_exact_quirks(sglang_server_factory):
    client = sglang_server_factory(protocol="sglang-smg", exact_quirks=True).client()
    assert client.generate([1], lora_id="ignored", max_new_tokens=1).completions[0].token_ids


@pytest.mark.slow
def test_the_fixtures_serve_sglangs_own_service(sglang_server_factory):
    server = sglang_server_factory(protocol="sglang-api-v1", incremental_streaming_output=True)
    server.script(Rule(text="Sunny.", chunks=(2, 4)))
    *deltas, completion = server.client().stream("And the weather?")
    assert [delta.text for delta in deltas[:2]] == ["Su", "nny."] and completion.text == "Sunny."
    assert [(call.prompt, call.outcome) for call in server.journal] == [
        ("And the weather?", "finished")
    ]


def test_the_page_has_every_field_of_a_rule_and_a_call():
    page = (user_project.DOCS / "guides" / "testing.md").read_text()
    fields = dataclasses.fields(Rule) + dataclasses.fields(Call)
    assert [field.name for field in fields if f"`{field.name}`" not in page] == []


def test_both_pages_open_with_the_same_go_example():
    assert user_project.blocks("go")[0] == user_project.blocks("go", "guides/go-testing.md")[0]
