"""Where the stand-in follows what real vLLM was seen to do, by default and with --exact-quirks."""

import json
import shutil

import grpc
import pytest

from tests.support.servers import eventually, serve
from tests.support.upstream import PROMPT, common, completes, refusal
from tests.support.vllm import connect, generate, pb, request

A, B, COMMA, BRACE = b"ab,}"
ENDLESS, ROOMY = {"max_tokens": None, "ignore_eos": True}, {"context_length": 1_000_000}
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


@pytest.fixture(scope="module")
def server():
    with serve("sim", protocol="vllm", max_running_requests=2, **ROOMY) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with connect(server.address) as stub:
        yield stub


@pytest.fixture(scope="module")
def exact():
    with (
        serve("sim", protocol="vllm", exact_quirks=True, **ROOMY) as server,
        connect(server.address) as stub,
    ):
        yield stub


def text(stub, **fields):
    answer = generate(stub, max_tokens=200, **fields)
    assert answer.finish_reason == "stop"
    return bytes(answer.output_ids[:-1]).decode()


def ending_of_abort(stub):
    call = stub.Generate(request(request_id="long", stream=True, logprobs=0, **ENDLESS))
    first = next(call)
    stub.Abort(pb.AbortRequest(request_ids=["long"]))
    *_, before, last = first, *call
    assert last.complete.finish_reason == "abort"
    assert not last.complete.HasField("output_logprobs")
    return before.chunk


def test_an_object_closes_after_its_listed_properties(stub):
    eager = {"logit_bias": {COMMA: 99, BRACE: 50}}
    assert json.loads(text(stub, json_schema=json.dumps(SCHEMA), **eager)) == {"a": 1}
    tag = {"type": "tag", "begin": "<", "end": ">"}
    tag["content"] = {"type": "json_schema", "json_schema": SCHEMA}
    tagged = text(stub, structural_tag=json.dumps({"format": tag}), **eager)
    assert json.loads(tagged.strip("<>")) == {"a": 1}
    opened = json.dumps(SCHEMA | {"additionalProperties": True})
    assert COMMA in generate(stub, json_schema=opened, max_tokens=200, **eager).output_ids


def test_a_grammar_without_an_ebnf_rule_is_lark(stub):
    grammar = '// not ::= this\n%llguidance {"no_forcing": false}\nstart: "a" B\nB: /b{2}/'
    assert text(stub, grammar=grammar) == "abb"


def test_the_start_of_a_stop_string_holds_back_no_token(stub):
    *chunks, _ = stub.Generate(request(stream=True, logit_bias={A: 99}, stop=["aaa"]))
    assert [each.chunk.token_ids for each in chunks] == [[A]] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"truncate_prompt_tokens": 2},
        {"kv_transfer_params_json": '{"do_remote_decode": true}'},
        {"kv_transfer_params": {"remote_host": "127.0.0.1", "remote_port": 1}},
    ],
)
def test_an_ignored_field_is_logged_once(stub, caplog, fields):
    plain = generate(stub)
    assert generate(stub, **fields) == generate(stub, **fields) == plain
    assert plain.prompt_tokens == len(PROMPT)
    (line,) = (each for each in caplog.messages if each.startswith("ignoring"))
    assert next(iter(fields)) in line


def test_a_profilers_failure_is_a_status(stub):
    for rpc, message in [
        (stub.StartProfile, common.StartProfileRequest()),
        (stub.StopProfile, common.StopProfileRequest()),
    ]:
        assert rpc.future(message).code() is grpc.StatusCode.INTERNAL


def test_utilization_is_the_share_of_the_pool(server, stub):
    call = stub.Generate(request(**ENDLESS))
    eventually(lambda: server.worker.load().engine.used_tokens)
    (load,) = stub.GetLoads(pb.GetLoadsRequest()).loads
    call.cancel()
    assert load.num_running_reqs / load.max_running_requests == 0.5
    assert 0 < load.utilization == load.token_usage != 0.5


def test_events_and_server_info_say_where_things_are(server, stub):
    eventually(lambda: not server.worker.engine.open_requests)
    events = stub.SubscribeKvEvents(common.SubscribeKvEventsRequest())
    events.initial_metadata()
    info = stub.GetServerInfo(pb.GetServerInfoRequest())
    generate(stub, [7] * 20)
    stored = next(events).events[0].stored
    events.cancel()
    assert (stored.medium, stored.kv_cache_spec_kind) == ("GPU", "full_attention")
    assert stored.tier == common.KV_CACHE_TIER_DEVICE and stored.HasField("group_idx")
    assert stored.locality == common.KV_CACHE_LOCALITY_LOCAL
    assert info.shm_namespace_id and f"torch.{info.multimodal_encoder_dtype}" == info.model_dtype


def test_only_exact_quirks_send_an_empty_chunk_after_an_abort(stub, exact):
    assert ending_of_abort(stub).token_ids
    assert ending_of_abort(exact) == pb.GenerateStreamChunk(prompt_tokens=len(PROMPT))


def test_only_exact_quirks_serve_an_empty_or_a_running_id(stub, exact):
    assert generate(exact, request_id="").output_ids
    asked = request(request_id="twice", stream=True, **ENDLESS)
    first, *both = stub.Generate(asked), exact.Generate(asked), exact.Generate(asked)
    assert all(next(call).chunk.token_ids for call in (first, *both))
    assert "already running" in refusal(stub.Generate(asked))
    first.cancel()
    exact.Abort(pb.AbortRequest(request_ids=["twice"]))
    assert [completes(call)[0].finish_reason for call in both] == ["abort", "abort"]


def test_with_exact_quirks_ignore_eos_goes_on_past_a_constraint(exact):
    (eos,) = exact.GetModelInfo(pb.GetModelInfoRequest()).eos_token_ids
    fields = {"regex": "a", "logit_bias": {B: 99}, "max_tokens": 4}
    assert generate(exact, **fields).output_ids == [A, eos]
    answer = generate(exact, ignore_eos=True, **fields)
    assert (answer.output_ids, answer.finish_reason) == ([A, eos, B, B], "length")


def test_with_exact_quirks_a_stop_token_ends_a_constraint_as_eos_does(stub, exact):
    fields = {"stop_token_ids": [COMMA], "logit_bias": {COMMA: 99}}
    assert generate(stub, regex="[a,]b", **fields).output_ids == [COMMA]
    answer = generate(exact, regex="[a,]b", **fields)
    assert (answer.output_ids, answer.matched_token_id) == ([A, B, COMMA], COMMA)
    refusal(exact.Generate(request(regex="a,", **fields)), grpc.StatusCode.FAILED_PRECONDITION)


@pytest.mark.parametrize(("exact_quirks", "expected"), [(False, -1), (True, 0)])
def test_the_id_of_a_missing_special_token(server, tmp_path, exact_quirks, expected):
    shutil.copy(server.deployment.tokenizer_folder / "tokenizer.json", tmp_path)
    flags = {"protocol": "vllm", "tokenizer_path": str(tmp_path), "exact_quirks": exact_quirks}
    with serve("sim", **flags) as other, connect(other.address) as stub:
        assert stub.GetModelInfo(pb.GetModelInfoRequest()).pad_token_id == expected
