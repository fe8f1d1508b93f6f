"""Our client against upstream's own servicer, which shares no code with ours."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_scheduler import ContextLengthError, SchedulerClient, UnsupportedError


@contextlib.contextmanager
def connected(*flags):
    command = [sys.executable, Path(__file__).with_name("upstream_servicer.py"), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with SchedulerClient(f"127.0.0.1:{int(process.stdout.readline())}") as client:
                yield client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def upstream():
    with connected() as client:
        yield client


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("count", [1, 4])
def test_every_token_arrives_once(upstream, n, count):
    options = {"n": n, "max_new_tokens": count, "prompt_logprobs_from": 2}
    prompt = [5, 6, 7, 8]
    whole, streamed = upstream.generate(prompt, **options), upstream.stream(prompt, **options)
    for result in (whole, streamed.result()):
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (4, n * count)
        assert [each.logprob for each in result.prompt_logprobs] == [-7 / 1024, -8 / 1024]
        for index, sample in enumerate(result.completions):
            ids = [100 * (index + 1) + at for at in range(count)]
            assert (sample.token_ids, sample.finish_reason) == (ids, "length")
            assert [each.logprob for each in sample.logprobs] == [-each / 1024 for each in ids]


def test_its_other_calls(upstream):
    assert upstream.protocol() == "sglang-smg"
    assert upstream.health() and upstream.abort("a")
    info = upstream.model_info()
    assert (info.max_req_input_len, info.vocab_size) == (8, None)


def test_only_an_embedding_model_embeds(upstream):
    with connected("--is-embedding") as client:
        assert client.embed([3, 4]) == [3, 4]
    with pytest.raises(UnsupportedError, match="generating model"):
        upstream.embed([3, 4])


def test_its_refusals(upstream):
    with pytest.raises(ContextLengthError) as failure:
        upstream.generate([1] * 9)
    assert (failure.value.prompt_tokens, failure.value.limit) == (9, 8)
    with pytest.raises(UnsupportedError, match=r"sglang-smg.*ListLoadedLoRAAdapters"):
        upstream.list_loras()
