"""What the clients put on the wire, and what they refuse to."""

import base64
import json
import math
import subprocess
import sys

import pytest
from google.protobuf import json_format

from sglang_scheduler import GenerateOptions, UnsupportedError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import HELLO_WORLD, complete


@pytest.fixture
def sent(server, client):
    """Makes a call, and returns the request as the server saw it."""

    def sent(prompt=HELLO_WORLD, **options):
        server.play(*[complete([], "abort")] * options.get("n", 1))
        client.generate(prompt, **options)
        return server.requests()[-1]

    return sent


def test_defaults_are_sent_as_values_and_never_as_zeros(sent):
    request = sent()
    assert request.sampling_params == pb.SamplingParams(
        temperature=1,
        top_p=1,
        top_k=-1,
        repetition_penalty=1,
        n=1,
        max_new_tokens=128,
        skip_special_tokens=True,
        spaces_between_special_tokens=True,
    )
    assert (request.logprob_start_len, request.return_logprob, request.stream) == (-1, False, False)


def test_zero_differs_from_unset(sent):
    params = sent(temperature=0, max_new_tokens=0).sampling_params
    assert (params.temperature, params.max_new_tokens) == (0, 0)
    assert params.HasField("max_new_tokens")
    assert not sent(max_new_tokens=None).sampling_params.HasField("max_new_tokens")


# Each option's value, and the part of the request that it sets.
EXPERTS = "routed_experts_start_len"
FURTHER = {
    "regex": ("a", {"sampling_params": {"regex": "a"}}),
    "json_schema": ({"type": "null"}, {"sampling_params": {"json_schema": '{"type": "null"}'}}),
    "ebnf": ("a", {"sampling_params": {"ebnf_grammar": "a"}}),
    "structural_tag": ({}, {"sampling_params": {"structural_tag": "{}"}}),
    "priority": (-2, {"sampling_params": {"custom_params": {"priority": -2}}}),
    "cache_salt": ("s", {"sampling_params": {"custom_params": {"cache_salt": "s"}}}),
    "lora_id": ("a", {"lora_id": "a"}),
    "logit_processor": ("p", {"custom_logit_processor": "p"}),
    "hidden_states": (True, {"return_hidden_states": True}),
    "routed_experts": (True, {"sampling_params": {"custom_params": {EXPERTS: 0}}}),
    "routed_experts_from": (2, {"sampling_params": {"custom_params": {EXPERTS: 2}}}),
    "require_reasoning": (True, {"require_reasoning": True}),
    "input_embeds": ([[1], [2], [3]], {"input_embeds": [1, 2, 3]}),
    "images": ([b"x"], {"mm_inputs": {"image_data": [b"x"]}}),
    "prompt_logprobs_from": (2, {"logprob_start_len": 1, "return_logprob": True}),
    "request_fields": ({"data_parallel_rank": 0}, {"data_parallel_rank": 0}),
}


@pytest.mark.parametrize("name", FURTHER)
def test_a_further_option_sets_its_own_field_alone(server, sent, name):
    server.offer("priority", "cache_salt", "image_data", EXPERTS)
    value, part = FURTHER[name]
    expected = pb.GenerateRequest()
    expected.CopyFrom(sent([1, 2, 3], request_id="a"))
    for field, given in part.items():
        addition = pb.GenerateRequest()
        json_format.ParseDict(json.loads(json.dumps({field: given}, default=as_base64)), addition)
        expected.MergeFrom(addition)
    assert sent([1, 2, 3], request_id="a", **{name: value}) == expected


def as_base64(data):
    return base64.b64encode(data).decode()


def test_every_option_reaches_the_wire(server, sent):
    server.offer("sampling_seed")
    alike = {
        "n": 2,
        "max_new_tokens": 9,
        "min_new_tokens": 3,
        "temperature": 0.5,
        "top_p": 0.75,
        "top_k": 4,
        "min_p": 0.25,
        "frequency_penalty": -1,
        "presence_penalty": 2,
        "repetition_penalty": 1.5,
        "stop": ["x", "y"],
        "stop_token_ids": [7],
        "ignore_eos": True,
        "no_stop_trim": True,
        "stream_interval": 5,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    reshaped = {
        "logit_bias": {5: -math.inf},
        "seed": 11,
        "custom_params": {"k": [1, {"a": None}]},
        "logprobs": True,
        "top_logprobs": 3,
        "token_ids_logprob": [8],
        "prompt_logprobs": True,
        "request_id": "job-1",
        "decode": True,
        "timeout_s": 60,
    }
    assert {*alike, *reshaped, *FURTHER, "metadata"} == {*GenerateOptions.__annotations__}

    params = pb.SamplingParams(**alike, logit_bias={"5": -math.inf})
    params.custom_params.update({"k": [1, {"a": None}], "sampling_seed": 11})
    assert sent("Hello world", **alike, **reshaped) == pb.GenerateRequest(
        request_id="job-1",
        tokenized={"input_ids": HELLO_WORLD},
        sampling_params=params,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=3,
        token_ids_logprob=[8],
    )


def test_a_lone_stop_string_is_not_split_into_characters(sent):
    assert sent(stop="END").sampling_params.stop == ["END"]


@pytest.mark.parametrize(
    "options", [{"top_logprobs": 1}, {"token_ids_logprob": [0]}, {"prompt_logprobs": True}]
)
def test_any_logprob_option_turns_logprobs_on(sent, options):
    assert sent(**options).return_logprob


def test_request_ids_are_distinct_and_of_one_length(sent):
    ids = {sent().request_id for _ in range(20)}
    assert len(ids) == 20
    assert {len(request_id) for request_id in ids} == {32}


def test_seed_zero_is_sent_and_the_server_is_asked_once(server, sent):
    server.offer("other", "sampling_seed")
    seeds = [sent(seed=seed).sampling_params.custom_params["sampling_seed"] for seed in (0, 1)]
    assert seeds == [0, 1]
    assert len(server.requests("GetServerInfo")) == 1


@pytest.mark.parametrize("info", [None, [pb.GetServerInfoResponse()]], ids=["no-rpc", "unlisted"])
def test_a_seed_that_would_be_ignored_is_refused(server, sent, info):
    if info:
        server.scripts["GetServerInfo"] = info
    with pytest.raises(UnsupportedError, match="seed"):
        sent(seed=7)
    assert not server.requests()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_tokens": 5}, TypeError, "did you mean 'max_new_tokens'"),
        ({"n": 0}, ValueError, "n must be from 1"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 1.5}, TypeError, "max_new_tokens"),
        ({"min_new_tokens": 129}, ValueError, "min_new_tokens"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"temperature": None}, TypeError, "temperature"),
        ({"top_p": 1.5}, ValueError, r"top_p must be in \(0, 1\], got 1.5"),
        ({"top_p": 1e-60}, ValueError, "top_p"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"logit_bias": {"5": 1}}, TypeError, "logit_bias"),
        ({"seed": 2**31}, ValueError, "seed"),
        ({"seed": 1, "custom_params": {"sampling_seed": 2}}, ValueError, "seed contradicts"),
        ({"custom_params": {"k": object()}}, TypeError, "custom_params"),
        ({"stop": ["a", ""]}, ValueError, "stop"),
        ({"stop_token_ids": 5}, TypeError, "stop_token_ids"),
        ({"logprobs": 5}, TypeError, "logprobs"),
        ({"logprobs": False, "top_logprobs": 2}, ValueError, "contradicts top_logprobs"),
        ({"request_id": ""}, ValueError, "request_id"),
        ({"timeout_s": 0}, ValueError, "timeout_s"),
        ({"prompt": ""}, ValueError, "prompt"),
        ({"prompt": []}, ValueError, "prompt"),
        ({"prompt": [1, -1]}, ValueError, "prompt"),
        ({"prompt": ["a", "b"]}, TypeError, "prompt"),
        ({"prompt": {1, 2}}, TypeError, "prompt"),
        ({"prompt": b"text"}, TypeError, "prompt"),
    ],
)
def test_bad_arguments_are_refused_by_name(server, sent, options, error, message):
    server.offer("sampling_seed")
    with pytest.raises(error, match=message):
        sent(**options)
    assert not server.requests()


@pytest.mark.parametrize(
    ("statement", "also_absent"),
    [("from sglang_scheduler import *", []), ("import sglang_scheduler.text", ["grpc", "google"])],
)
def test_imports_load_nothing_heavy(statement, also_absent):
    code = f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "sglang_scheduler" in loaded
    assert not loaded & {"torch", "numpy", "tokenizers", "huggingface_hub", *also_absent}
