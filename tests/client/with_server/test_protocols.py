"""One client against a real server for each protocol."""

import asyncio
import contextlib
import functools
import json

import pytest
from click.testing import CliRunner
from grpc import StatusCode

from sglang_scheduler import (
    AsyncSchedulerClient,
    ContextLengthError,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from sglang_scheduler.cli import main
from tests.support.servers import serve

OLD = ["sglang-0.5.6", "sglang-0.5.3rc2"]
NATIVE = ["sglang-api-v1", "vllm-native"]
HTTP = "sglang-http"
PROMPT = list(b"Hello world")
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module", params=["sglang-smg", *OLD, "vllm", *NATIVE, HTTP])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def server(protocol):
    with serve(**{"http_port": 0} if protocol == HTTP else {"protocol": protocol}) as server:
        server.address = server.http_url or server.address
        yield server


@pytest.fixture(scope="module")
def other(server, client):
    with SchedulerClient(server.address, tokenizer=client.tokenizer()) as other:
        yield other


def essence(result):
    """Apart from what depends on the request's name and on the cache."""
    usage = result.usage
    return result.completions, result.prompt_logprobs, usage.prompt_tokens, usage.completion_tokens


def test_the_protocol_is_detected(client, other, server, protocol):
    async def detect():
        async with AsyncSchedulerClient(server.address) as client:
            return await client.protocol()

    assert client.protocol() == "sglang"
    assert other.protocol() == asyncio.run(detect()) == protocol
    assert other.health()


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"top_logprobs": 3, "prompt_logprobs": True},
        {"top_logprobs": 1, "prompt_logprobs_from": 4, "max_new_tokens": 1},
        {"prompt_logprobs_from": 1, "max_new_tokens": 0},
        {"regex": "[a-c]{3}", "ignore_eos": False, "decode": True},
    ],
)
def test_greedy_calls_agree(client, other, n, options):
    options = GREEDY | options | {"n": n}
    expected = essence(client.generate(PROMPT, **options))
    assert essence(other.generate(PROMPT, **options)) == expected
    assert essence(other.stream(PROMPT, **options).result()) == expected


def test_stops_and_scores_agree(client, other):
    third = client.generate(PROMPT, **GREEDY).completions[0].token_ids[2]
    for options in (
        {"stop_token_ids": [third]},
        {"stop_token_ids": [third], "ignore_eos": False},
        {"regex": "abcdefgh", "stop": "cd"},
        {"regex": "abcdefgh", "stop": ["1", "2", "3", "4", "cd"]},
    ):
        options = GREEDY | options | {"decode": True}
        expected = essence(client.generate(PROMPT, **options))
        assert essence(other.generate(PROMPT, **options)) == expected
    assert other.score("Hello", " world") == client.score("Hello", " world")


@pytest.mark.parametrize(
    "options",
    [
        {"top_logprobs": 2, "prompt_logprobs": True, "regex": "[a-c]{8}"},
        {"n": 2, "regex": "aΔbΔcd", "stop": "Δc", "max_new_tokens": 12},
        {"regex": "abcdefgh", "stop": "cd", "no_stop_trim": True},
        {"regex": "abcdefgh", "stop": ["1", "2", "3", "4", "cd"]},
        {"regex": "ab", "skip_special_tokens": False, "no_stop_trim": True, "ignore_eos": False},
    ],
)
def test_text_prompts_agree(client, other, options):
    expected = essence(client.generate("Héllo", **GREEDY | options))
    assert essence(other.generate("Héllo", **GREEDY | options)) == expected
    assert essence(other.stream("Héllo", **GREEDY | options).result()) == expected


def test_no_limit_is_not_a_default_limit(other):
    with other.stream(PROMPT, **GREEDY | {"max_new_tokens": None}) as events:
        assert any(events.usage.completion_tokens > 130 for _ in events)


def test_an_abort_of_our_own_is_a_finish_reason(other):
    with other.stream(PROMPT, **GREEDY | {"max_new_tokens": None}) as events:
        next(events)
        other.abort(events.request_id)
        assert events.result().completions[0].finish_reason == "abort"


def test_an_overlong_prompt_is_an_error(client, other, protocol):
    length = client.model_info().max_context_length + 1
    with pytest.raises(ServerError) as failure:
        other.generate([1] * length)
    if protocol in OLD:
        assert failure.value.code is StatusCode.ABORTED
    else:
        assert isinstance(failure.value, ContextLengthError)
        assert failure.value.prompt_tokens == length


def test_a_seed_repeats_or_is_refused(other, protocol):
    draw = functools.partial(other.generate, PROMPT, max_new_tokens=8)
    if protocol in ("vllm", *NATIVE, HTTP):
        assert draw(seed=0).completions == draw(seed=0).completions != draw(seed=1).completions
        apart = [draw(seed=seed).completions[0].token_ids for seed in (5, 6)]
        assert [each.token_ids for each in draw(seed=5, n=2).completions] == apart
    else:
        with pytest.raises(UnsupportedError, match=f"{protocol} cannot honour seed"):
            draw(seed=0)


def test_each_query_is_answered_or_refused_by_name(other, protocol):
    answered = set()
    for name in ("model_info", "server_info", "loads", "flush_cache", "list_loras"):
        try:
            getattr(other, name)()
            answered.add(name)
        except UnsupportedError as error:
            assert protocol in str(error)
    newer = {"model_info", "server_info", "loads", "flush_cache"}
    older = {"sglang-0.5.6": {"model_info", "server_info"}, "sglang-0.5.3rc2": set()}
    older |= dict.fromkeys(NATIVE, older["sglang-0.5.6"])
    older["vllm-native"] = {"model_info", "server_info", "list_loras"}
    older[HTTP] = newer | {"list_loras"}
    assert answered == older.get(protocol, newer)


def test_placeholders_are_never_passed_on(client, other, protocol):
    expected = client.model_info().vocab_size if protocol in ("vllm", HTTP) else None
    vocab_size = None
    with contextlib.suppress(UnsupportedError):
        vocab_size = other.model_info().vocab_size
    assert vocab_size == expected


@pytest.mark.parametrize("name", ["sglang-smg", "sglang-0.5.6", "vllm"])
def test_embeddings_come_in_any_layout(name):
    with serve(protocol=name, is_embedding=True) as server, SchedulerClient(server.address) as c:
        assert sum(value**2 for value in c.embed(PROMPT)) == pytest.approx(1, abs=1e-3)


def test_the_commands_work(client, server, protocol, tmp_path):
    def run(*arguments, input=None):
        options = ["--target", server.address]
        if protocol == "sglang-0.5.3rc2":
            options += ["--tokenizer", client.model_info().tokenizer_path]
        result = CliRunner().invoke(main, [*arguments, *options], input, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    short, output = ["--max-new-tokens", "4"], tmp_path / "answers.jsonl"
    assert run("info").split()[:2] == ["protocol", protocol]
    assert json.loads(run("info", "--json", "--protocol", protocol))["protocol"] == protocol
    assert json.loads(run("generate", "Hi", "--json", *short))["usage"]["completion_tokens"] > 0
    assert run("chat", *short, "--regex", "ok", input="Hi\n").strip() == "ok"
    run("batch", "-", "--output", str(output), *short, input='{"prompt": "Hi"}\n')
    assert "result" in json.loads(output.read_text())
    assert json.loads(run("bench", "--requests", "2", "--json", *short))
