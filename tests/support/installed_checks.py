"""A user's tests of an installed wheel. release/test_versions.py runs them in each environment.

$MODEL is sim or tiny, and $KERNELS says whether the wheel was built with a compiler.
"""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import trustme

from sglang_ref_server.testing import Rule, Server
from sglang_scheduler import IncompleteStreamError, SchedulerClient, ServerError, Tls

MODEL = os.environ["MODEL"]
SHORT = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def model():
    with Server(MODEL, device="cpu", enable_metrics=True) as server:
        yield server


def test_the_wheel_is_what_runs(model):
    assert Path(sys.prefix) in Path(importlib.util.find_spec("sglang_scheduler").origin).parents
    if MODEL == "tiny":
        assert model.facts["ops"].startswith("native") == (os.environ["KERNELS"] == "yes")


def test_generate(model):
    first, second = model.client().generate("Hi", n=2, top_logprobs=2, **SHORT).completions
    assert first.token_ids == second.token_ids and len(first.token_ids) == 4
    assert first.token_ids == [next(iter(entry.top)) for entry in first.logprobs]


def test_a_constrained_chat_under_asyncio(model):
    async def chat():
        async with model.async_client() as client:
            messages = [{"role": "user", "content": "Hi"}]
            return await client.chat(messages, json_schema={"enum": ["yes", "no"]})

    assert asyncio.run(chat()).completions[0].parsed in ("yes", "no")


def test_reports(model):
    client = model.client()
    assert client.server_info().server_args["model_path"] == MODEL
    assert client.health() and len(client.loads()) == 1
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{model.facts['metrics_port']}/metrics") as page:
        assert b"sglang:" in page.read()


def test_a_scripted_fault_and_the_journal(sglang_server):
    sglang_server.script(Rule(times=1, cut_after_tokens=2), Rule(text="hello there"))
    client = sglang_server.client()
    with pytest.raises(IncompleteStreamError):
        client.stream("hi").result()
    assert client.generate("hi", seed=7).completions[0].text == "hello there"
    calls = sglang_server.journal.wait_for(2)
    assert [call.outcome for call in calls] == ["fault", "finished"]
    assert calls[1].request["sampling_params"]["custom_params"] == {"sampling_seed": 7}


@pytest.mark.parametrize("protocol", ["sglang-0.5.6", "vllm"])
def test_another_protocol_is_detected(protocol):
    with Server(protocol=protocol) as server, SchedulerClient(server.address) as client:
        assert len(client.generate([1, 2], **SHORT).completions[0].token_ids) == 4
        assert client.protocol() == protocol and client.server_info().server_args


def test_tls_and_a_key(tmp_path):
    authority, pem, roots = trustme.CA(), tmp_path / "server.pem", tmp_path / "roots.pem"
    authority.cert_pem.write_to_path(roots)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with Server(tls_cert=pem, tls_key=pem, api_key="right", client_tls=Tls(ca_file=roots)) as it:
        assert it.client().generate("Hi", **SHORT).usage.completion_tokens == 4
        with pytest.raises(ServerError) as refusal:
            it.client(api_key="wrong").generate([1])
    assert refusal.value.code.name == "UNAUTHENTICATED"


def test_prefill_and_decode(sglang_server, sglang_server_factory):
    prefill = sglang_server_factory(disaggregation_mode="prefill")
    decode = sglang_server_factory(disaggregation_mode="decode")
    place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": int(prefill.facts["bootstrap_port"])}
    fields = {"disaggregated_params": place | {"bootstrap_room": 7}}

    async def both():
        clients = (prefill.async_client(), decode.async_client())
        calls = [each.generate([5, 6, 7], request_fields=fields, **SHORT) for each in clients]
        return await asyncio.gather(*calls)

    alone = sglang_server.client().generate([5, 6, 7], **SHORT)
    assert asyncio.run(both())[1].completions[0].token_ids == alone.completions[0].token_ids


def test_the_command(sglang_server, tmp_path):
    def run(*arguments):
        program = Path(sys.executable).with_name("sglang-scheduler")
        command = [program, *arguments, "--target", sglang_server.address]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout
        return done.stdout

    run("check")  # It exits with 1 if the server breaks any of the protocol's rules.
    sglang_server.script(Rule(text="pong"))
    assert "pong" in run("generate", "ping")
    (tmp_path / "in").write_text('{"prompt": "ping"}\n')
    run("batch", "in", "--output", "out")
    assert json.loads((tmp_path / "out").read_text())["result"]["completions"][0]["text"] == "pong"
