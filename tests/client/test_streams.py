"""Each form that servers give a Generate stream, and each way that one can fail."""

import math
import pickle

import pytest
from grpc import StatusCode

from sglang_scheduler import (
    Completion,
    ContextLengthError,
    Delta,
    IncompleteStreamError,
    PromptLogprob,
    ProtocolError,
    ServerError,
    UnsupportedError,
    Usage,
)
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import (
    EOS,
    HELLO_WORLD,
    RGB,
    WAIT_S,
    A,
    chunk,
    complete,
    input_logprobs,
    logprob_of,
    output_logprobs,
    row,
    sample,
    status,
)

FIVE = [1, 2, 3, 4, 5]
ENDINGS = {
    "last-step-unsent": [chunk([1]), chunk([2, 3]), complete([4, 5], completion_tokens=5)],
    "last-step-repeated": [chunk([1, 2, 3]), chunk([4, 5]), complete([4, 5], completion_tokens=5)],
    "cumulative": sample(FIVE),
    "last-step-counted-alone": [chunk([1, 2, 3, 4]), chunk([5]), complete([5])],
    "empty-chunks": [chunk([]), chunk(FIVE), chunk([]), complete(FIVE)],
    "no-chunks": [complete(FIVE)],
    "unknown-messages": [pb.GenerateResponse(request_id="x"), *sample(FIVE)],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_token_is_reported_once(server, client, ending):
    server.play(*ENDINGS[ending])
    with client.stream(HELLO_WORLD, logprobs=True) as events:
        *deltas, completion = events
        result = events.result()
    assert all(delta.token_ids for delta in deltas)
    assert [i for delta in deltas for i in delta.token_ids] == completion.token_ids == FIVE
    assert [entry for delta in deltas for entry in delta.logprobs] == completion.logprobs
    assert [(e.token_id, e.logprob) for e in completion.logprobs] == [
        (i, logprob_of(i)) for i in FIVE
    ]
    assert (result.completions, result.usage.completion_tokens) == ([completion], 5)
    assert completion.text is None


def test_usage_counts_the_prompt_once_and_never_falls(server, client):
    chunks = [chunk([token], index=i, cached_tokens=1) for token in RGB for i in range(3)]
    server.play(*chunks, *(complete(RGB, index=i, cached_tokens=1) for i in range(3)))
    with client.stream(HELLO_WORLD, n=3) as events:
        counts = [events.usage.completion_tokens for _ in events]
        assert events.result().usage == Usage(
            prompt_tokens=2, cached_tokens=1, completion_tokens=12
        )
    assert counts == [*range(1, 13), 12, 12, 12]


def test_a_sample_finishes_without_waiting_for_the_others(server, client):
    server.play(
        chunk(RGB[:2]),
        chunk([A, EOS], index=1),
        complete([A, EOS], "stop", index=1, matched_token_id=EOS),
        chunk(RGB[2:]),
        complete(RGB),
    )
    with client.stream(HELLO_WORLD, n=2) as events:
        order = [(type(event), event.index) for event in events]
        completions = events.result().completions
    assert order == [(Delta, 0), (Delta, 1), (Completion, 1), (Delta, 0), (Completion, 0)]
    assert [(c.token_ids, c.matched_stop) for c in completions] == [(RGB, None), ([A, EOS], EOS)]


@pytest.mark.parametrize(
    ("indexes", "expected"), [([0, 0, 0], [[10], [11], [12]]), ([2, 0, 1], [[11], [12], [10]])]
)
def test_unstreamed_samples_are_numbered_by_index_or_by_arrival(server, client, indexes, expected):
    server.play(*(complete([10 + i], index=index) for i, index in enumerate(indexes)))
    completions = client.generate(HELLO_WORLD, n=3).completions
    assert [(c.index, c.token_ids) for c in completions] == list(enumerate(expected))


@pytest.mark.parametrize("reason", ["abort", "repetition"])
def test_any_finish_reason_is_passed_on(server, client, reason):
    server.play(complete([], reason))
    assert client.generate(HELLO_WORLD).completions[0].finish_reason == reason


def test_prompt_logprobs_start_with_no_value_and_count_once(server, client):
    scores = input_logprobs(RGB, top=[{}, {1: -1}, {2: -2}, {3: -3}])
    scores.token_ids[-1] = 0  # As upstream reports the vocabulary's last id.
    fields = {"input_logprobs": scores, "output_logprobs": output_logprobs([A], top_logprobs=[{}])}
    server.play(chunk([A], **fields), complete([A], **fields))
    with client.stream(RGB, prompt_logprobs=True, top_logprobs=1) as events:
        assert events.result().prompt_logprobs == [
            PromptLogprob(RGB[0], None, {}),
            *(PromptLogprob(RGB[i], logprob_of(RGB[i]), {i: -i}) for i in (1, 2, 3)),
        ]


def test_scoring_alone_returns_no_tokens(server, client):
    next_token = pb.OutputLogProbs(token_ids_logprobs=[row({7: -0.5})])
    server.play(complete([], input_logprobs=input_logprobs(RGB), output_logprobs=next_token))
    result = client.generate(RGB, max_new_tokens=0, prompt_logprobs=True, token_ids_logprob=[7])
    assert [entry.logprob for entry in result.prompt_logprobs[2:]] == [*map(logprob_of, RGB[2:])]
    completion = result.completions[0]
    assert (completion.token_ids, completion.next_token_logprobs) == ([], {7: -0.5})


def test_rows_are_sorted_and_follow_their_tokens(server, client):
    unsorted, requested = row({1: -math.inf, 2: -1, 3: -2}), [row({9: -1}), row({9: -2})]
    first = output_logprobs([1], top_logprobs=[unsorted], token_ids_logprobs=requested[:1])
    # Upstream's complete has the last step's logprobs, but the requested rows of every step.
    last = output_logprobs([2], top_logprobs=[row({2: 0})], token_ids_logprobs=requested)
    server.play(
        chunk([1], output_logprobs=first), complete([2], completion_tokens=2, output_logprobs=last)
    )
    with client.stream(HELLO_WORLD, top_logprobs=3, token_ids_logprob=[9]) as events:
        logprobs = events.result().completions[0].logprobs
    assert list(logprobs[0].top.items()) == [(2, -1), (3, -2), (1, -math.inf)]
    assert [entry.requested for entry in logprobs] == [{9: -1}, {9: -2}]


@pytest.mark.parametrize(
    ("option", "value"),
    [("top_logprobs", 2), ("token_ids_logprob", [1]), ("prompt_logprobs", True)],
)
def test_an_option_that_the_server_ignored_is_named(server, client, option, value):
    server.play(complete([A]))
    with pytest.raises(UnsupportedError, match=option):
        client.generate(HELLO_WORLD, **{option: value})


def test_a_cut_stream_raises_with_what_had_arrived(server, client):
    server.play(complete([A]), chunk(RGB[:1], index=1), chunk(RGB[1:2], index=1))
    with client.stream("Hello world", n=3) as events:
        with pytest.raises(IncompleteStreamError, match=r"\[1, 2\]"):
            list(events)
        with pytest.raises(IncompleteStreamError) as again:
            events.result()
    partial = pickle.loads(pickle.dumps(again.value)).partial
    assert [(c.text, c.finish_reason) for c in partial.completions] == [
        ("a", "length"),
        ("red green", None),
        ("", None),
    ]


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (status(StatusCode.UNAVAILABLE, "broke"), StatusCode.UNAVAILABLE),
        (pb.GenerateResponse(error={"message": "broke"}), StatusCode.INTERNAL),
        (
            pb.GenerateResponse(error={"message": "broke", "http_status_code": "429"}),
            StatusCode.RESOURCE_EXHAUSTED,
        ),
    ],
)
def test_a_failure_after_output_is_raised_and_not_retried(server, client, failure, code):
    server.play(chunk([A]), failure)
    with client.stream(HELLO_WORLD) as events:
        assert next(events).token_ids == [A]
        with pytest.raises(ServerError) as caught:
            next(events)
    assert (type(caught.value), caught.value.code) == (ServerError, code)
    assert caught.value.message == "broke"
    assert len(server.requests()) == 1


@pytest.mark.parametrize("in_band", [False, True])
@pytest.mark.parametrize(
    "message",
    [
        "tokenized.input_ids: the prompt has 17 tokens, but the limit is 15",
        "Input length (17 tokens) exceeds the maximum allowed length (16 tokens). Shorten it.",
        "The input (17 tokens) is longer than the model's context length (16 tokens).",
    ],
)
def test_a_long_prompt_is_a_typed_error_with_both_numbers(server, client, message, in_band):
    error = pb.GenerateResponse(error={"message": message, "http_status_code": "400"})
    server.play(error if in_band else status(StatusCode.INVALID_ARGUMENT, message))
    with pytest.raises(ContextLengthError) as caught:
        client.generate([1] * 17)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.prompt_tokens, copy.limit) == (StatusCode.INVALID_ARGUMENT, 17, 15)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([chunk([A], index=1)], "sample 1, but n is 1"),
        ([complete([A]), chunk([A])], "after its end"),
        ([complete([A]), complete([A])], "after its end"),
        ([chunk([A]), complete([A], completion_tokens=5)], "5 tokens, but only 2"),
        ([chunk([A, A], output_logprobs=output_logprobs([A]))], "logprobs for 1 of 2"),
        ([b"\xff\xff"], "malformed GenerateResponse"),
    ],
)
def test_a_broken_rule_raises_and_cancels_the_call(server, client, steps, message):
    server.play(*steps, server.hang)
    events = client.stream(HELLO_WORLD, logprobs=True)
    with pytest.raises(ProtocolError, match=message):
        events.result()
    assert server.ended.wait(WAIT_S)


def test_a_message_may_exceed_grpcs_default_limit(server, client):
    server.play(complete([A], all_hidden_states=[{"values": [1.0] * (2 << 20)}]))
    assert client.generate(HELLO_WORLD).completions[0].token_ids == [A]
