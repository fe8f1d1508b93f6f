"""One Python program and one Go program, each unchanged, get transformers' answers everywhere."""

import json
import re
import subprocess
import urllib.request
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from sglang_scheduler import Delta, SchedulerClient
from tests.engines.answers import PROMPT, PROMPT_IDS, answer, greedy
from tests.engines.services import HTTP, SERVICES

LONG = {"max_new_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected(oracle, smollm):
    """A stop string that begins inside the third greedy token, and ends with the fourth."""
    ids, decode = greedy(oracle, 4), AutoTokenizer.from_pretrained(smollm).decode
    cut = len(decode(ids[:2])) + 2
    return SimpleNamespace(ids=ids, text=decode(ids)[:cut], stop=decode(ids)[cut:])


@pytest.fixture
def client(engine, service, smollm):
    with SchedulerClient(engine.address, tokenizer=smollm, api_key=service.admin_key) as client:
        yield client


@pytest.fixture
def several(engine):
    """How many samples a stream that ends early has. On rc2, more than one come only when whole."""
    return 1 if engine.protocol == "sglang-0.5.3rc2" else 3


def gauge(engine, name):
    host, port = engine.address.split(":")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{host}:{int(port) + 1}/metrics") as reply:
        return float(re.search(rf"(?m)^{name}{{.*}} (\S+)$", reply.read().decode())[1])


def running(engine, client):
    """How many samples the engine is decoding beside a probe.

    SGLang's load query is stale or hangs, but it logs the count with each prefill. The line may
    follow that prefill's reply, so the probe takes a second step. vLLM's own service has no load
    query, but its HTTP port has the count.
    """
    client.generate([2], max_new_tokens=2, ignore_eos=True)
    if engine.protocol == "vllm-native":
        return gauge(engine, "vllm:num_requests_running")
    if engine.protocol == "vllm":
        return sum(load.num_running_reqs for load in client.loads())
    return int(re.findall(rb"Prefill batch.*#running-req: (\d+)", engine.log.read_bytes())[-1])


def comes_to(count, engine, client):
    """Ten probes take far fewer steps than a long sample needs to end by itself."""
    return any(running(engine, client) == count for _ in range(10))


def assert_left(engine, client, before):
    """SGLang 0.5.3 forgets a cancelled call's id, so nothing can free its sample."""
    assert comes_to(before + 1 if engine.name == "sglang-0.5.3" else 0, engine, client)


def assert_stopped(result, streamed, expected, oracle):
    assert streamed == [expected.text] * 3
    assert [entry.token_id for entry in result.prompt_logprobs] == PROMPT_IDS
    assert result.prompt_logprobs[0].logprob is None
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (5, 12)
    assert [sample.index for sample in result.completions] == [0, 1, 2]
    for sample in result.completions:
        assert (sample.token_ids, sample.text) == (expected.ids, expected.text)
        assert (sample.finish_reason, sample.matched_stop) == ("stop", expected.stop)
        found = answer(sample, result.prompt_logprobs)
        assert [len(row) for row in found.top] == [2] * 8
        oracle.check(found)


def assert_aborted(results, several):
    reasons = [[sample.finish_reason for sample in result.completions] for result in results]
    assert reasons == [["abort"], ["abort"] * several]
    assert all(len(c.token_ids) < 1000 for result in results for c in result.completions)


def test_the_python_client(engine, client, several, expected, oracle):
    assert client.protocol() == engine.protocol
    before = running(engine, client)

    streamed = [""] * 3
    options = {"temperature": 0, "max_new_tokens": 8, "top_logprobs": 2, "prompt_logprobs": True}
    with client.stream(PROMPT, n=3, stop=expected.stop, **options) as events:
        for event in events:
            if isinstance(event, Delta):
                streamed[event.index] += event.text
        assert_stopped(events.result(), streamed, expected, oracle)

    aborted = []
    for n in (1, several):
        with client.stream([1], n=n, **LONG) as events:
            next(events)
            client.abort(events.request_id)
            aborted.append(events.result())
    assert_aborted(aborted, several)

    with client.stream([1], n=several, **LONG) as events:
        next(events)
        assert comes_to(before + several, engine, client)
    assert_left(engine, client, before)


def like_python(fields):
    """Gives a Go struct the names that Python's class has."""
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in fields)
    value = SimpleNamespace(**dict(zip(names, fields.values(), strict=True)))
    if "Top" in fields:
        value.top = {candidate.token_id: candidate.logprob for candidate in value.top or ()}
    if "TokenIDs" in fields:
        value.token_ids = value.token_ids or []
    return value


@pytest.mark.services(*(name for name in SERVICES if name != HTTP))
def test_the_go_client(engine, client, several, expected, oracle, smollm, go_program):
    flags = {"target": engine.address, "tokenizer": smollm, "prompt": PROMPT, "stop": expected.stop}
    flags["several"], before = several, running(engine, client)
    command = [go_program("internal/transcript"), *(f"-{k}={v}" for k, v in flags.items())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        found = json.loads(program.stdout.readline(), object_hook=like_python)
        assert found.protocol == engine.protocol
        assert_stopped(found.stopped, found.streamed, expected, oracle)
        assert_aborted(found.aborted, several)
        assert_left(engine, client, before)
    assert program.returncode == 0
