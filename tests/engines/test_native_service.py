"""The engines' own services read and write text, so a client needs no tokenizer for them."""

import json
import subprocess
import urllib.request

import pytest
from transformers import AutoTokenizer

from sglang_scheduler import Delta, SchedulerClient, UnsupportedError
from sglang_scheduler.text import Tokenizer
from tests.engines.answers import PROMPT, PROMPT_IDS, greedy
from tests.engines.services import NATIVE

pytestmark = pytest.mark.services(*NATIVE)


@pytest.fixture(scope="module")
def continuation(oracle, smollm):
    return AutoTokenizer.from_pretrained(smollm).decode(greedy(oracle, 8))


@pytest.mark.services("sglang-1.0.1")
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


def test_the_python_client_needs_no_tokenizer(engine, continuation, monkeypatch):
    monkeypatch.setattr(Tokenizer, "__init__", lambda *_, **__: pytest.fail("it loaded one"))
    options = {"temperature": 0, "max_new_tokens": 8}
    with SchedulerClient(engine.address) as client:
        assert client.generate(PROMPT, **options).completions[0].text == continuation
        with client.stream(PROMPT, **options) as events:
            assert "".join(e.text for e in events if isinstance(e, Delta)) == continuation


def test_the_go_client_is_given_no_tokenizer(engine, continuation, go_program):
    flags = f"-target={engine.address}", f"-prompt={PROMPT}", "-stop=never", "-several=1"
    printed = subprocess.check_output([go_program("internal/transcript"), *flags], input=b"")
    assert json.loads(printed)["Streamed"] == [continuation] * 3


def test_what_the_service_lacks_is_refused_by_name(engine):
    with SchedulerClient(engine.address) as client:
        for name, call in {
            "embed": lambda: client.embed(PROMPT_IDS),
            "loads": client.loads,
            "flush": client.flush_cache,
        }.items():
            with pytest.raises(UnsupportedError, match=f"(?i){name}"):
                call()
