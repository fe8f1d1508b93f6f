"""SGLang 1.0.1 runs, and serves only a protocol that we do not speak."""

import json
import subprocess
import urllib.request

import pytest

from sglang_scheduler import SchedulerClient, UnsupportedError
from tests.engines.answers import PROMPT_IDS, greedy

pytestmark = pytest.mark.releases("sglang-1.0.1")


def test_it_answers_over_http_as_transformers_does(engine, oracle):
    host, port = engine.address.split(":")
    body = {"input_ids": PROMPT_IDS, "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
    request = urllib.request.Request(
        f"http://{host}:{int(port) + 1}/generate",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request) as reply:
        assert json.load(reply)["output_ids"] == greedy(oracle, 4)


def test_the_python_client_refuses_it_by_name(engine):
    refused = pytest.raises(UnsupportedError, match=r"sglang\.api\.v1")
    with SchedulerClient(engine.address) as client, refused:
        client.generate(PROMPT_IDS)


def test_the_go_client_refuses_it_by_name(engine, go_program):
    command = [go_program("examples/generate"), f"-target={engine.address}", "-ids=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "sglang.api.v1" in done.stderr
