"""The gateways that speak only vLLM's own services, in front of `--protocol vllm-native`."""

import pytest

from sglang_scheduler import SchedulerClient
from tests.interop.gateway import vllm_gateways
from tests.support.gateway import user
from tests.support.servers import serve


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return vllm_gateways.install(tmp_path_factory.mktemp("gateways") / "env")


@pytest.mark.parametrize("start", [vllm_gateways.vllm_router, vllm_gateways.dynamo])
def test_a_streamed_chat_has_the_tokens_of_a_direct_call(start, programs, tmp_path):
    messages = user("What is the capital of France?")
    with serve("sim") as plain, SchedulerClient(plain.address) as client:
        direct = client.chat(messages, temperature=0, max_new_tokens=12)
    with (
        serve("sim", protocol="vllm-native") as worker,
        start(programs, worker, tmp_path) as (gateway, processes),
    ):
        *chunks, last = gateway.chat.completions.create(
            model="sim",
            messages=messages,
            temperature=0,
            max_tokens=12,
            stream=True,
            stream_options={"include_usage": True},
        )
        addresses = vllm_gateways.addresses(processes)
    assert addresses and all(each.is_loopback for each in addresses), addresses
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    (expected,) = direct.completions
    assert "".join(pieces) == expected.text  # Each of sim's tokens is one byte.
    assert len(list(filter(None, pieces))) > 1
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    counts = last.usage.prompt_tokens, last.usage.completion_tokens
    assert counts == (direct.usage.prompt_tokens, len(expected.token_ids))
