"""Both of our clients against the real server."""

import asyncio
import json
import subprocess
import sys

import pytest

from sglang_scheduler import AsyncSchedulerClient, ContextLengthError, SchedulerClient
from tests.support.hub import SMOLLM
from tests.support.paths import ROOT
from tests.support.servers import eventually, serve
from tests.support.upstream import PROMPT, completes, request

OPTIONS = {"n": 3, "seed": 7, "max_new_tokens": 8, "top_logprobs": 2, "prompt_logprobs": True}


@pytest.fixture(scope="module")
def client(tiny):
    with SchedulerClient(f"grpc://{tiny.address}") as client:
        yield client


def test_python_reports_what_upstreams_stubs_see(client, stub):
    result = client.generate("Hello world", **OPTIONS)
    raw = completes(
        stub.Generate(request(n=3, seed=7, temperature=1, max_new_tokens=8, return_logprob=True))
    )
    for completion, complete in zip(result.completions, raw, strict=True):
        assert completion.token_ids == list(complete.output_ids)
        text = bytes(id_ for id_ in completion.token_ids if id_ < 256).decode(errors="replace")
        assert completion.text == text
        logprobs = [entry.logprob for entry in completion.logprobs]
        assert logprobs == pytest.approx(list(complete.output_logprobs.token_logprobs), abs=1e-4)
    assert [entry.token_id for entry in result.prompt_logprobs] == PROMPT
    assert result.prompt_logprobs[0].logprob is None
    assert result.usage.prompt_tokens == len(PROMPT)
    assert result.usage.completion_tokens == sum(complete.completion_tokens for complete in raw)


def test_streaming_and_asyncio_give_the_same_samples(client, tiny):
    async def generate():
        async with AsyncSchedulerClient(tiny.address) as other:
            return await other.generate("Hello world", **OPTIONS)

    with client.stream("Hello world", **OPTIONS) as events:
        results = [
            events.result(),
            client.generate("Hello world", **OPTIONS),
            asyncio.run(generate()),
        ]
    first, *others = ([(c.token_ids, c.text) for c in result.completions] for result in results)
    assert others == [first, first]


def test_go_agrees_with_python(client, tiny, go_program):
    flags = ["-target", tiny.address, "-ids", ",".join(map(str, PROMPT)), "-seed", "7", "-json"]
    go = json.loads(subprocess.check_output([go_program("examples/generate"), *flags]))
    python = client.generate(PROMPT, **OPTIONS)
    pairs = list(zip(go["prompt_logprobs"], python.prompt_logprobs, strict=True))
    for theirs, ours in zip(go["completions"], python.completions, strict=True):
        assert (theirs["token_ids"], theirs["finish_reason"]) == (
            ours.token_ids,
            ours.finish_reason,
        )
        pairs += zip(theirs["logprobs"], ours.logprobs, strict=True)
    for theirs, ours in pairs:
        assert theirs["logprob"] == pytest.approx(ours.logprob, abs=1e-4)
        assert dict(theirs["top"] or []) == pytest.approx(ours.top, abs=1e-4)
    assert go["usage"]["completion_tokens"] == python.usage.completion_tokens


def test_leaving_a_stream_frees_the_server_and_overflow_is_typed():
    with serve(context_length=8000) as server, SchedulerClient(server.address) as client:
        with client.stream(PROMPT, n=3, max_new_tokens=None, ignore_eos=True) as events:
            next(events)
        eventually(lambda: server.worker.engine.load.running == 0)
        assert server.worker.engine.load.generated_tokens < 8000
        with pytest.raises(ContextLengthError) as refused:
            client.generate([1] * 8000)
    assert (refused.value.prompt_tokens, refused.value.limit) == (8000, 7999)


@pytest.mark.parametrize("model", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.slow)])
def test_the_demo_runs_both_clients_and_stops_its_server(model):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "demo.py", model], text=True
    )
    _, python, go, last = ("\n" + output).split("\n== ")[1:]
    assert last == "Stopping the server\n"
    for part in (python, go):
        assert all(f"sample {index}" in part for index in range(3))
