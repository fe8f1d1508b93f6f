"""What the Python client does over HTTP beyond test_clients.py, against SGLang itself."""

import json

import pytest
from click.testing import CliRunner

from sglang_scheduler import SchedulerClient, UnsupportedError
from sglang_scheduler.cli import main
from tests.engines.answers import PROMPT, PROMPT_IDS, greedy
from tests.engines.services import HTTP

pytestmark = pytest.mark.services(HTTP)


@pytest.fixture
def client(engine, service):
    with SchedulerClient(engine.address, api_key=service.admin_key) as client:
        yield client


def test_a_stream_outlives_the_abort_that_follows_its_refused_first_try(client):
    """The engine refuses the limit, and aborts that id two seconds later."""
    with client.stream(PROMPT_IDS, max_new_tokens=100_000, ignore_eos=True) as events:
        next(events)
        for _ in range(3):
            assert client.health()  # This takes a second.
        assert not client.flush_cache()
        client.abort(events.request_id)
        assert events.result().completions[0].finish_reason == "abort"
    assert client.flush_cache(wait_s=30)


def test_scores_and_constraints(client, oracle):
    assert client.score(PROMPT_IDS, greedy(oracle, 2)).is_greedy
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert client.generate(PROMPT, json_schema=schema).completions[0].parsed == {"a": 1}
    banned = dict.fromkeys(greedy(oracle, 1), float("-inf"))
    reply = client.generate(PROMPT, logit_bias=banned, temperature=0, max_new_tokens=1)
    assert reply.completions[0].token_ids != list(banned)


def test_what_the_engine_would_pass_over_is_refused(client):
    for option, value in {"priority": 1, "images": [b"a"]}.items():
        with pytest.raises(UnsupportedError, match=option):
            client.generate(PROMPT, **{option: value})
    with pytest.raises(UnsupportedError, match="generating model"):
        client.embed(PROMPT)


def test_the_commands(engine, tmp_path):
    def run(*arguments, input=None):
        result = CliRunner().invoke(main, arguments, input, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    target, short = ("--target", engine.address), ("--max-new-tokens", "4")
    assert json.loads(run("info", "--json", *target))["server"]["sglang_version"] == "1.0.1"
    assert run("chat", *target, *short, "--regex", "ok", input="Hi\n").strip() == "ok"
    run("batch", "-", "--output", f"{tmp_path}/out", *target, *short, input='{"prompt": "Hi"}\n')
    assert "result" in json.loads((tmp_path / "out").read_text())
    assert json.loads(run("bench", "--requests", "2", "--json", *target, *short))
