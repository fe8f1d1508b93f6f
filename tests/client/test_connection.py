"""Retries, metadata, readiness, many prompts and the client's own stop strings."""

import json
import math

import pytest
from grpc import StatusCode

from sglang_scheduler import ServerError, UnsupportedError, _transport, logprobs
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import (
    HELLO_WORLD,
    RGB,
    WAIT_S,
    A,
    chunk,
    complete,
    input_logprobs,
    row,
    sample,
    status,
)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_transport, "_FIRST_PAUSE_S", 0.001)


def failing(times, code=StatusCode.UNAVAILABLE):
    left = iter(range(times, -99, -1))
    return lambda context: next(left) > 0 and context.abort(code, "not now")


def test_unavailable_is_retried_twice_before_the_first_message(server, client):
    server.play(failing(2), *sample([A]))
    server.scripts["HealthCheck"] = [failing(2), pb.HealthCheckResponse(healthy=True)]
    assert client.generate(HELLO_WORLD).completions[0].token_ids == [A] and client.health()
    assert len(server.calls) == 6


@pytest.mark.parametrize(
    ("steps", "retries", "calls"),
    [
        ([status(StatusCode.UNAVAILABLE)], 2, 3),
        ([status(StatusCode.UNAVAILABLE)], 0, 1),
        ([chunk([A]), status(StatusCode.UNAVAILABLE)], 2, 1),
        ([status(StatusCode.INVALID_ARGUMENT)], 2, 1),
    ],
)
def test_nothing_else_is_retried(server, connect, steps, retries, calls):
    server.play(*steps)
    with pytest.raises(ServerError):
        connect(max_retries=retries).stream(HELLO_WORLD).result()
    assert len(server.calls) == calls


def test_metadata_of_the_client_and_of_the_call_arrive(server, connect):
    seen = {}
    server.play(lambda context: seen.update(context.invocation_metadata()), *sample([A]))
    connect(metadata={"Authorization": "Bearer a"}).generate([A], metadata={"trace": "7"})
    assert seen.items() >= {("authorization", "Bearer a"), ("trace", "7")}
    with pytest.raises(ValueError, match="printable") as failure:
        connect(metadata={"key": "secret\n"})
    assert "secret" not in str(failure.value)


def test_wait_until_ready(server, client):
    server.scripts["HealthCheck"] = [failing(4), pb.HealthCheckResponse(healthy=True)]
    client.wait_until_ready()
    assert len(server.calls) == 5
    server.scripts["HealthCheck"] = [pb.HealthCheckResponse(message="warming up")]
    with pytest.raises(ServerError, match="not ready"):
        client.wait_until_ready(timeout_s=0.3)


def test_one_failure_among_many_loses_nothing(server, client):
    server.play(*sample([A]))
    counts, items = (
        [],
        [[1], {"prompt": [2], "top_p": 10**400}, {"prompt": [3], "top_k": 5}, {}, "Hi"],
    )
    found = client.generate_many(
        items, top_k=2, concurrency=2, progress=lambda *c: counts.append(c)
    )
    assert [type(each).__name__[0] for each in found] == ["G", "V", "G", "V", "G"]
    sent = {(each.tokenized.input_ids[0], each.sampling_params.top_k) for each in server.requests()}
    assert sent == {(1, 2), (3, 5), (17250, 2)} and counts == [(done, 5) for done in range(1, 6)]
    with pytest.raises(TypeError, match="did you mean 'top_k'"):
        client.generate_many([[1]], topk=1)


def test_the_client_matches_stops_for_a_server_without_a_tokenizer(server, client):
    info = pb.GetServerInfoResponse()
    info.server_args["skip_tokenizer_init"] = True  # The lowest protobuf takes no dict here.
    server.scripts["GetServerInfo"] = [info]
    server.play(chunk(RGB), chunk([A]), complete([A], index=1), server.hang)
    result = client.generate(HELLO_WORLD, n=2, stop="een bl", decode=True, logprobs=True)
    first = result.completions[0]
    assert (first.text, first.finish_reason, first.matched_stop) == ("red gr", "stop", "een bl")
    assert first.token_ids == RGB[:3] and len(first.logprobs) == 3
    assert result.completions[1].finish_reason == "length"
    (sent,) = server.requests()
    assert sent.stream and not sent.sampling_params.stop and server.ended.wait(WAIT_S)


def test_client_stops_keep_the_prompts_logprobs_or_say_that_they_are_missing(server, client):
    info = pb.GetServerInfoResponse()
    info.server_args["skip_tokenizer_init"] = True
    server.scripts["GetServerInfo"] = [info]
    options = {"stop": "red", "prompt_logprobs": True}
    # They come with the end of a sample that the client has already cut.
    late = complete(RGB, input_logprobs=input_logprobs(HELLO_WORLD))
    server.play(chunk(RGB), late, chunk(RGB, index=1))
    result = client.generate(HELLO_WORLD, n=2, **options)
    assert [each.token_id for each in result.prompt_logprobs] == HELLO_WORLD
    server.play(chunk(RGB), late)
    with pytest.raises(UnsupportedError, match="sent nothing for prompt_logprobs"):
        client.generate(HELLO_WORLD, **options)


def test_the_server_is_asked_again_before_an_extension_is_refused(server, client):
    server.offer()
    server.play(complete([A]))
    with pytest.raises(UnsupportedError, match="seed"):
        client.generate([A], seed=1)
    assert len(server.requests("GetServerInfo")) == 1
    server.offer("sampling_seed")
    for seed in (1, 2):
        client.generate([A], seed=seed)
    assert (len(server.requests("GetServerInfo")), len(server.requests())) == (2, 2)


def test_priority_zero_needs_no_extension_but_can_be_contradicted(server, client):
    server.play(complete([A]))
    client.generate([A], priority=0)
    assert not server.requests()[0].sampling_params.HasField("custom_params")
    with pytest.raises(ValueError, match="priority contradicts"):
        client.generate([A], priority=0, custom_params={"priority": 5})


@pytest.mark.parametrize("option", [{"priority": 1}, {"cache_salt": "a"}, {"images": [b"x"]}])
def test_an_extension_that_the_server_lacks_is_an_error(server, client, option):
    server.offer("sampling_seed")
    with pytest.raises(UnsupportedError, match=next(iter(option))):
        client.generate([A], **option)


@pytest.mark.parametrize(
    "reply", [{"embedding": [3, 4, 12]}, {"complete": {"embedding": [3, 4, 12]}}]
)
def test_either_embed_layout(server, client, reply):
    server.scripts["Embed"] = [pb.EmbedResponse(**reply)]
    assert client.embed([A]) == [3, 4, 12] and client.embed([]) == []
    assert client.embed(["a", "b"], dimensions=2) == [pytest.approx([7.8, 10.4])] * 2


def test_reshaped_logprobs_are_strict_json(server, client, gpt2):
    first = complete([138])
    first.complete.output_logprobs.top_logprobs.append(row({A: -0.5, 138: -math.inf}))
    empty = complete([], index=1)
    server.play(first, empty)
    result = client.generate([A], n=2, top_logprobs=2, decode=True)
    value = -138 / 1024
    (entry,) = logprobs.to_openai(result.completions[0], gpt2)["content"]
    assert (entry["token"], entry["bytes"], entry["logprob"]) == ("\ufffd", [0xCE], value)
    assert [(top["token"], top["logprob"]) for top in entry["top_logprobs"]] == [
        ("a", -0.5),
        ("\ufffd", -9999),
    ]
    info = logprobs.to_meta_info(result)
    assert info["output_token_logprobs"] == [[value, 138, None]]
    assert info["output_top_logprobs"][0][0] == [-0.5, A, None]
    assert logprobs.to_padded(result.completions, pad_token_id=9) == (
        [[138], [9]],
        [[value], [0]],
        [[True], [False]],
    )
    json.dumps(info, allow_nan=False)
    assert json.loads(result.to_json())["completions"][0]["logprobs"][0]["top"]["138"] < -3e38
