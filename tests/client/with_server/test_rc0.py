"""A program without logprobs gets from the stand-in of sglang 0.5.3rc0 what it gets from ours."""

import pytest
from grpc import StatusCode

from sglang_scheduler import SchedulerClient, ServerError, UnsupportedError
from tests.support.servers import serve

RC0 = "sglang-0.5.3rc0"
GREEDY = {"temperature": 0, "max_new_tokens": 9}


@pytest.fixture(scope="module")
def rc0(client):
    with (
        serve(protocol=RC0, context_length=256) as server,
        SchedulerClient(server.address, tokenizer=client.tokenizer()) as other,
    ):
        yield other


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"ignore_eos": True},
        {"regex": "abcdefgh", "stop": "cd"},
        {"regex": "abcdefgh", "stop_token_ids": [ord("c")]},
    ],
)
def test_greedy_chats_agree(client, rc0, n, options):
    messages, options = [{"role": "user", "content": "Hi"}], GREEDY | options | {"n": n}
    expected = client.chat(messages, **options)
    for result in (rc0.chat(messages, **options), rc0.stream_chat(messages, **options).result()):
        assert result.completions == expected.completions
        assert result.usage.prompt_tokens == expected.usage.prompt_tokens


def test_a_long_prompt_is_an_error_and_a_score_is_refused(rc0):
    with pytest.raises(ServerError) as failure:
        rc0.generate([1] * 256)
    assert failure.value.code is StatusCode.ABORTED
    with pytest.raises(UnsupportedError, match=f"{RC0} cannot honour prompt_logprobs"):
        rc0.score("Hello", " world")


def test_an_abort_ends_every_sample():
    with (
        serve("sim", protocol=RC0, sim_decode_ms=100) as server,
        SchedulerClient(server.address) as client,
        client.stream([1], n=3, max_new_tokens=None, ignore_eos=True) as events,
    ):
        next(event for event in events if event.index == 0)
        assert client.abort(events.request_id)
        assert [each.finish_reason for each in events.result().completions] == ["abort"] * 3
