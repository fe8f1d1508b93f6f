"""`--protocol vllm`, through upstream's stubs and against transformers' numbers."""

import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grpc
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.oracle import Oracle, largest_error
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import PROMPT, common, completes, refusal
from tests.support.vllm import connect, generate, pb, request

EOS, BOS = 258, 257
A, B = b"ab"
INCLUDED = {"include_stop_str_in_output": True}


@pytest.fixture(scope="module")
def server():
    with serve(protocol="vllm", context_length=512) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with connect(server.address) as stub:
        yield stub


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.deployment.tokenizer_folder)


def test_a_stream_counts_each_message_and_repeats_its_last_step(stub):
    whole = generate(stub, logprobs=0)
    *chunks, last = stub.Generate(request(stream=True, logprobs=0, prompt_logprobs=0))
    assert [id_ for each in chunks for id_ in each.chunk.token_ids] == whole.output_ids
    assert {each.chunk.completion_tokens for each in chunks} == {1}
    assert (last.complete.output_ids, last.complete.completion_tokens) == (whole.output_ids[5:], 1)
    assert [each.chunk.HasField("input_logprobs") for each in chunks] == [True] + [False] * 5
    assert not last.complete.HasField("input_logprobs")
    chunk, complete = stub.Generate(request(stream=True, max_tokens=1, prompt_logprobs=0))
    assert chunk.chunk.input_logprobs == complete.complete.input_logprobs != pb.InputLogProbs()


def test_text_is_tokenized_and_prompts_are_cut_from_the_left(stub):
    assert generate(stub, "Hello world").output_ids == generate(stub).output_ids
    cut = generate(stub, "Hello world", truncate_prompt_tokens=5)
    assert (cut.prompt_tokens, cut.output_ids) == (5, generate(stub, list(b"world")).output_ids)
    assert generate(stub, "a" * 900, truncate_prompt_tokens=-1).prompt_tokens == 511


def test_logprobs_come_before_bias_penalties_and_temperature(stub, oracle):
    steering = {"temperature": 0.5, "logit_bias": {A: 4}, "presence_penalty": 1, "seed": 3}
    answer = generate(stub, logprobs=3, prompt_logprobs=2, **steering)
    tokens = PROMPT + list(answer.output_ids)
    scores = [each.value for each in answer.input_logprobs.token_logprobs[1:]]
    found = scores + list(answer.output_logprobs.token_logprobs)
    assert largest_error(found, oracle.scores(tokens)) < 1e-5
    assert not answer.input_logprobs.token_logprobs[0].HasField("value")
    rows = [*answer.input_logprobs.top_logprobs[1:], *answer.output_logprobs.top_logprobs]
    assert [len(row.values) for row in rows] == [2] * 10 + [3] * 6
    for row, own, expected in zip(rows, tokens[1:], oracle.logprobs(tokens), strict=False):
        others = [id_ for id_ in expected.topk(3).indices.tolist() if id_ != own]
        assert row.token_ids == [own, *others][: len(row.values)]
        assert largest_error(list(row.values), expected[list(row.token_ids)]) < 1e-5


def test_logprobs_come_after_the_constraint(stub, oracle):
    answer = generate(stub, regex="[ab]", logprobs=0, logit_bias={B: 50})
    expected = oracle.logits(PROMPT)[-1, [A, B]].log_softmax(0)[1].item()
    assert answer.output_ids == [B, EOS]
    assert answer.output_logprobs.token_logprobs == pytest.approx([expected, 0], abs=1e-5)
    assert (answer.finish_reason, answer.WhichOneof("matched_stop")) == ("stop", None)


def test_bias_comes_first_and_repetition_sees_the_prompt(stub, oracle):
    bias = dict.fromkeys(PROMPT, 6.0)
    penalties = {"repetition_penalty": 1.9, "frequency_penalty": 0.7, "presence_penalty": 1.1}
    found = generate(stub, max_tokens=30, ignore_eos=True, logit_bias=bias, **penalties).output_ids
    tokens = PROMPT + list(found)
    for step, logits in enumerate(oracle.logits(tokens)[len(PROMPT) - 1 : -1]):
        logits[list(bias)] += 6
        seen = torch.tensor([tokens[: len(PROMPT) + step]])
        logits = RepetitionPenaltyLogitsProcessor(1.9)(seen, logits[None])[0]
        for id_, count in Counter(found[:step]).items():
            logits[id_] -= 0.7 * count + 1.1
        assert found[step] == logits.argmax()
    assert set(found) & set(PROMPT) and set(found) - set(PROMPT)


@pytest.mark.parametrize("cut", [{"top_k": 12}, {"min_p": 0.2}, {"top_k": 30, "min_p": 0.1}])
def test_top_p_is_a_share_of_the_survivors(stub, oracle, cut):
    logits = oracle.logits(PROMPT)[-1:] / 2
    warpers = MinPLogitsWarper(cut.get("min_p", 0.0)), TopKLogitsWarper(cut.get("top_k", 259))
    for warper in (*warpers, TopPLogitsWarper(0.5)):
        logits = warper(None, logits)
    asked = request(temperature=2, top_p=0.5, n=1024, max_tokens=1, seed=1, **cut)
    drawn = {each.output_ids[0] for each in completes(stub.Generate(asked))}
    assert drawn == set(logits[0].isfinite().nonzero()[:, 0].tolist())


def test_sample_i_has_the_seed_plus_i_and_zero_is_a_seed(stub):
    def outputs(**fields):
        found = completes(stub.Generate(request(temperature=None, max_tokens=12, **fields)))
        assert [each.index for each in found] == list(range(len(found)))
        return [tuple(each.output_ids) for each in found]

    three = outputs(seed=0, n=3)
    assert three == outputs(seed=0) + outputs(seed=1, n=2)
    assert len(set(three)) == 3
    assert outputs(seed=-1) != outputs(seed=-1)
    assert outputs(seed=-7) == outputs(seed=-7)


@pytest.mark.parametrize(
    ("fields", "length", "reason", "matched"),
    [
        ({"logit_bias": {EOS: 99}}, 1, "stop", None),
        ({"logit_bias": {EOS: 99}, "ignore_eos": True}, 6, "length", None),
        ({"logit_bias": {EOS: 99}, "min_tokens": 2}, 3, "stop", None),
        ({"logit_bias": {A: 99}, "ignore_eos": True, "stop_token_ids": [A]}, 1, "stop", A),
        ({"logit_bias": {A: 99}, "stop": ["aa"]}, 2, "stop", "aa"),
        ({"logit_bias": {A: 99}, "stop": ["aa"], "min_tokens": 4}, 5, "stop", "aa"),
        ({"logit_bias": {A: 99}, "stop": ["aa"] * 5, "stop_token_ids": [B] * 129}, 2, "stop", "aa"),
        ({"logit_bias": {BOS: 99}, "stop": ["|>", "<|"]}, 1, "stop", "<|"),
        ({"logit_bias": {BOS: 99}, "stop": ["|>", "><|"], "min_tokens": 1}, 2, "stop", "><|"),
        ({"logit_bias": {BOS: 99}, "stop": [">", "|>"]}, 1, "stop", ">"),
        ({"logit_bias": {EOS: 99}, "stop": ["<|"]}, 1, "stop", None),
        ({"logit_bias": {EOS: 99}, "stop": ["<|"], **INCLUDED}, 1, "stop", "<|"),
        ({"logit_bias": {EOS: 99}, "stop_token_ids": [EOS]}, 1, "stop", None),
        ({"logit_bias": {EOS: 99}, "stop_token_ids": [EOS], "ignore_eos": True}, 1, "stop", EOS),
        ({"logit_bias": {A: 99}, "stop": ["a"], "stop_token_ids": [A]}, 1, "stop", A),
        ({"regex": ""}, 1, "stop", None),
        ({"regex": "a", "ignore_eos": True}, 2, "stop", None),
        ({"logit_bias": {BOS: 99}, "stop": ["<|"]}, 1, "stop", "<|"),
        ({"logit_bias": {BOS: 99}, "stop": ["<|"], "skip_special_tokens": True}, 6, "length", None),
    ],
)
def test_stop_rules(stub, fields, length, reason, matched):
    answer = generate(stub, **fields)
    kind = answer.WhichOneof("matched_stop")
    found = len(answer.output_ids), answer.finish_reason, kind and getattr(answer, kind)
    assert found == (length, reason, matched)


def test_constraints(stub):
    def text(**fields):
        answer = generate(stub, **{"max_tokens": 200, "temperature": 1, "seed": 0, **fields})
        return bytes(answer.output_ids[:-1]).decode()

    choices = ["a.b", "(x|y)\n", "Δ/\\", ""]
    for choice, first in zip(choices, (A, ord("("), "Δ".encode()[0], EOS), strict=True):
        assert text(choice={"choices": choices}, logit_bias={first: 99}) == choice
    assert json.loads(text(json_object=True, logit_bias={ord("}"): 99})) == {}
    assert text(json_schema='{"const": 12}') == "12"
    assert text(grammar='root ::= "yes"', grammar_from_first_token=True) == "yes"
    tag = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": {"const": 1}}}
    tags = {"triggers": ["<f"], "tags": [tag | {"end": "!"}], "type": "triggered_tags"}
    tags |= {"at_least_one": True, "stop_after_first": True}
    assert text(structural_tag=json.dumps({"format": tags})) == "<f>1!"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("input_ids", {"prompt": []}),
        ("input", {"prompt": ""}),
        ("input_ids", {"prompt": [259]}),
        ("text", {"prompt": "a" * 512}),
        ("request_id", {"request_id": ""}),
        ("max_tokens", {"max_tokens": 0}),
        ("min_tokens", {"min_tokens": 7}),
        ("temperature", {"temperature": 2.5}),
        (".n", {"n": 2}),
        ("repetition_penalty", {"repetition_penalty": -1}),
        ("stop", {"stop": list("abcde")}),
        ("stop_token_ids", {"stop_token_ids": range(129)}),
        ("logprobs", {"logprobs": 21}),
        ("prompt_logprobs", {"prompt_logprobs": -1}),
        ("logit_bias", {"logit_bias": {-1: 1}}),
        ("logit_bias", {"logit_bias": {1: math.nan}}),
        ("truncate_prompt_tokens", {"prompt": "a", "truncate_prompt_tokens": 0}),
        ("input_ids", {"prompt": [A] * 900, "truncate_prompt_tokens": -1}),
        ("json_object", {"json_object": False}),
        ("json_schema", {"json_schema": ""}),
        ("json_schema", {"json_schema": "$$ANY$$"}),
        ("grammar", {"grammar": " "}),
        ("grammar", {"grammar": 'root: "a"'}),
        ("structural_tag", {"structural_tag": ""}),
        ("regex", {"regex": "a\0"}),
        ("choice", {"choice": {}}),
        ("regex", {"regex": "("}),
        ("data_parallel_rank", {"data_parallel_rank": 1}),
        ("pixel_values.shm", {"mm_inputs": {"pixel_values": {"shm": {"name": "x"}}}}),
        ("pixel_values.remote", {"mm_inputs": {"pixel_values": {"remote": {"nbytes": 1}}}}),
        ("modality", {"mm_inputs": {"modality": common.VIDEO}}),
        ("encoder_input_key", {"mm_inputs": {"encoder_input_key": "patches"}}),
        ("extra_mm_inputs", {"extra_mm_inputs": [{}]}),
        ("media_refs", {"media_refs": {"items": [{"url": "data:,"}]}}),
        ("kv_transfer_params", {"kv_transfer_params": {"remote_host": "127.0.0.1"}}),
        ("kv_transfer_params_json", {"kv_transfer_params_json": "[]"}),
    ],
)
def test_bad_input_is_refused_by_name(stub, name, fields):
    assert refusal(stub.Generate(request(**fields))).partition(":")[0].endswith(name)


def test_abort_takes_a_list_and_flush_times_out(server, stub):
    with engine_held(server):
        names, long = ("a", "ab", "b"), {"max_tokens": 400, "ignore_eos": True}
        calls = [stub.Generate(request(request_id=name, **long)) for name in names]
        eventually(lambda: server.worker.engine.open_requests == 3)
        pending = stub.Abort.future(pb.AbortRequest(request_ids=["unknown", "a", "b"]))
        flush = stub.FlushCache.future(common.FlushCacheRequest(timeout_s=1e-6))
        eventually(lambda: server.worker.engine.core._inbox.qsize() >= 5)
    pending.result()
    assert flush.exception().code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert [completes(call)[0].finish_reason for call in calls] == ["abort", "length", "abort"]
    assert stub.FlushCache(common.FlushCacheRequest()).success


def test_the_other_rpcs(server, stub):
    assert stub.HealthCheck(pb.HealthCheckRequest()).message == "Health"
    model, info = stub.GetModelInfo(pb.GetModelInfoRequest()), pb.GetServerInfoRequest()
    assert (model.vocab_size, model.eos_token_ids, model.max_req_input_len) == (259, [EOS], 512)
    info = stub.GetServerInfo(info)
    assert (info.block_size, info.model_dtype, info.server_type) == (16, "torch.float32", "")
    (load,) = stub.GetLoads(pb.GetLoadsRequest()).loads
    assert load.max_total_num_tokens == server.deployment.capacity.tokens
    assert list(stub.GetTokenizer(common.GetTokenizerRequest()))[-1].sha256

    with pytest.raises(grpc.RpcError, match="num_steps"):
        stub.StartProfile(common.StartProfileRequest(num_steps=1))
    assert stub.StartProfile(common.StartProfileRequest()).success
    assert stub.StopProfile(common.StopProfileRequest()).success

    generate(stub, [B] * 20)
    events = stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
    events.initial_metadata()
    stub.HealthCheck(pb.HealthCheckRequest())
    generate(stub, [7] * 20)
    assert next(events).events[0].stored.blocks[0].token_ids == [7] * 16
    resume = common.SubscribeKvEventsRequest(start_sequence_number=1)
    refusal(stub.SubscribeKvEvents(resume), grpc.StatusCode.OUT_OF_RANGE)


def test_embed(oracle):
    with serve(protocol="vllm", is_embedding=True) as server, connect(server.address) as stub:
        reply = stub.Embed(pb.EmbedRequest(request_id="e", tokenized={"input_ids": PROMPT}))
    last = oracle.model.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert (reply.embedding_dim, reply.prompt_tokens) == (64, 11)
    assert largest_error(list(reply.embedding), last / last.norm()) < 1e-5


EARLY_CLIENT = """
import grpc, json, sys
from smg_grpc_proto.generated import vllm_engine_pb2 as pb, vllm_engine_pb2_grpc as rpc
stub = rpc.VllmEngineStub(grpc.insecure_channel(sys.argv[1]))
params = {"temperature": 0, "max_tokens": 6, "logprobs": 1}
asked = pb.GenerateRequest(request_id="x", text="Hello world", stream=True, sampling_params=params)
ids = [id_ for reply in stub.Generate(asked) for id_ in reply.chunk.token_ids]
stub.Abort(pb.AbortRequest(request_ids=["x"]))
healthy = stub.HealthCheck(pb.HealthCheckRequest()).healthy
rpcs = len(pb.DESCRIPTOR.services_by_name["VllmEngine"].methods)
print(json.dumps([ids, healthy, stub.GetModelInfo(pb.GetModelInfoRequest()).vocab_size, rpcs]))
"""


@pytest.mark.interop
def test_upstreams_early_stubs_drive_it(server, stub, tmp_path):
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*uv, "--target", tmp_path, "smg-grpc-proto==0.4.3"], check=True)
    command = [sys.executable, "-c", EARLY_CLIENT, server.address]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert found == [generate(stub).output_ids, True, 259, 8]
