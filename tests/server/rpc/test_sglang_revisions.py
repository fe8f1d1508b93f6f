"""The habits that each named revision has, as a client with that revision's schema sees them."""

import contextlib
import json
from functools import cache

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.server.rpc.revisions import OLD, RC2, SMG, revision
from tests.support import upstream
from tests.support.servers import engine_held, eventually
from tests.support.upstream import PROMPT, common, completes, refusal

EOS, A = 258, ord("a")


@pytest.fixture(scope="module")
def of():
    with contextlib.ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(revision(name, context_length=256)))


@pytest.fixture(scope="module")
def greedy(stub):
    return list(completes(stub.Generate(upstream.request(max_new_tokens=4)))[0].output_ids)


@pytest.mark.parametrize(("name", "in_chunks"), [(SMG, 4), (OLD, 3), (RC2, 3)])
def test_a_streamed_complete_holds_the_last_step(of, greedy, name, in_chunks):
    *chunks, last = of(name).generate(stream=True, return_logprob=True)
    assert [id_ for each in chunks for id_ in each.chunk.token_ids] == greedy[:in_chunks]
    assert last.complete.output_ids == last.complete.output_logprobs.token_ids == greedy[3:]
    assert last.complete.completion_tokens == 4


@pytest.mark.parametrize("name", [SMG, OLD, RC2])
def test_only_streamed_samples_are_numbered(of, greedy, name):
    whole = completes(of(name).generate(n=3, min_new_tokens=2, ignore_eos=True))
    assert [(each.index, each.output_ids) for each in whole] == [(0, greedy)] * 3
    assert {each.index for each in completes(of(name).generate(n=3, stream=True))} == {0, 1, 2}


@pytest.mark.parametrize("name", [OLD, RC2])
def test_old_errors_are_messages(of, name):
    for fields in ({"top_p": 1.5}, {"max_new_tokens": -1}, {"n": -1}):
        (reply,) = of(name).generate(**fields)
        assert reply.error.http_status_code == "500"
        assert next(iter(fields)) in reply.error.message
    stuck = {"regex": "a", "logit_bias": {str(A): -float("inf")}}
    late = {"return_logprob": True, "logprob_start_len": len(PROMPT) + (name == OLD)}
    for fields in ({"prompt": [A] * 300}, {"regex": "("}, late, stuck):
        found = completes(of(name).generate(n=2, stream=True, **fields))
        assert [(each.index, each.finish_reason) for each in found] == [(0, "abort"), (1, "abort")]
    reply = of(name).stub.Embed(of(name).pb.EmbedRequest(request_id="e"))
    assert reply.error.code == "INTERNAL_ERROR"


def test_smg_errors_are_statuses(of):
    assert "top_p" in refusal(of(SMG).generate(top_p=1.5))
    assert "return_hidden_states" in refusal(of(SMG).generate(return_hidden_states=True))
    call = of(SMG).generate(regex="a", logit_bias={str(A): -float("inf")})
    refusal(call, grpc.StatusCode.FAILED_PRECONDITION)
    assert ("smg-constraint-failed", "engine") in call.trailing_metadata()
    with revision(SMG, max_running_requests=1, max_queued_requests=0) as own:
        with engine_held(own.server):
            first = own.generate()
            eventually(lambda: own.server.worker.engine.open_requests == 1)
            second = own.generate()
            eventually(lambda: own.server.worker.engine.open_requests == 2)
        refusal(second, grpc.StatusCode.UNAVAILABLE)
        assert completes(first)


@pytest.mark.parametrize(("name", "reason"), [(SMG, "stop"), (OLD, "length")])
def test_eos_on_the_last_allowed_token(of, name, reason):
    (answer,) = completes(of(name).generate(max_new_tokens=1, logit_bias={str(EOS): 99}))
    assert (answer.output_ids, answer.finish_reason) == ([EOS], reason)


def test_rc2_has_its_own_zero_values_and_health_check(of):
    def outputs(name, **fields):
        call = of(name).generate(top_k=0, n=2, ignore_eos=True, **fields)
        return {tuple(each.output_ids) for each in completes(call)}

    assert [len(each) for each in outputs(RC2, max_new_tokens=0)] == [128, 128]
    assert [len(each) for each in outputs(OLD, max_new_tokens=None)] == [254 - len(PROMPT)]
    pb, stub = of(RC2).pb, of(RC2).stub
    assert not stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert stub.HealthCheck(pb.HealthCheckRequest(tokenized={"input_ids": [1]})).healthy
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        health_pb2_grpc.HealthStub(of(RC2).channel).Check(health_pb2.HealthCheckRequest())


def test_what_the_real_engine_ignores_is_named_in_the_log(of, caplog):
    def output(name):
        fields = {"repetition_penalty": 2, "logit_bias": {str(A): 12}, "max_new_tokens": 30}
        return set(completes(of(name).generate(**fields))[0].output_ids)

    assert output(OLD) == {A} != output(SMG)
    assert "ignoring sampling_params.repetition_penalty" in caplog.text


@pytest.mark.parametrize(("name", "numbers"), [(SMG, {4, 5, 6}), (OLD, {1, 2}), (RC2, {1, 2})])
def test_the_embed_layout(name, numbers):
    from sglang_scheduler.proto.sglang.sglang_scheduler_pb2 import EmbedResponse

    # The input fills the context, since the engine's shorter limit is only for generation.
    with revision(name, is_embedding=True, context_length=16) as own:
        request = own.pb.EmbedRequest(request_id="e", tokenized={"input_ids": [5] * 16})
        reply = own.stub.Embed(request)
    wide = EmbedResponse.FromString(reply.SerializeToString())
    assert {field.number for field, _ in wide.ListFields()} == numbers
    assert len(wide.embedding or wide.complete.embedding) == 64


@pytest.mark.parametrize(("name", "rpcs"), [(SMG, 15), (OLD, 6), (RC2, 4)])
def test_reflection_shows_the_revision_and_other_rpcs_are_missing(of, name, rpcs):
    service = "sglang.grpc.scheduler.SglangScheduler"
    ask = [reflection_pb2.ServerReflectionRequest(file_containing_symbol=service)]
    (reply,) = reflection_pb2_grpc.ServerReflectionStub(of(name).channel).ServerReflectionInfo(
        iter(ask)
    )
    file = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
    assert len(file.service[0].method) == rpcs
    with pytest.raises(grpc.RpcError, match="not implemented" if name == SMG else "not found"):
        of(name).channel.unary_unary(f"/{service}/ListLoadedLoRAAdapters")(b"")


@pytest.mark.parametrize("name", [SMG, OLD])
def test_information_has_upstreams_gaps(of, name):
    pb, stub = of(name).pb, of(name).stub
    model = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (model.vocab_size, model.eos_token_ids, model.max_req_input_len) == (128256, [], 250)
    assert "extensions" not in stub.GetServerInfo(pb.GetServerInfoRequest()).scheduler_info
    assert stub.Abort(pb.AbortRequest(request_id="unknown")).success
    if name == SMG:
        resume = common.SubscribeKvEventsRequest(start_sequence_number=1)
        refusal(stub.SubscribeKvEvents(resume), grpc.StatusCode.OUT_OF_RANGE)


@pytest.mark.parametrize("name", [SMG, OLD])
def test_the_end_of_the_context_is_kept_back(of, name):
    (answer,) = completes(of(name).generate([A] * 249, max_new_tokens=9, ignore_eos=True))
    assert (len(answer.output_ids), answer.finish_reason) == (5, "length")
    if name == SMG:
        assert "has 250 tokens, but the limit is 249" in refusal(of(SMG).generate([A] * 250))


def test_an_old_refusal_has_the_token_that_follows_token_zero(of):
    (expected,) = completes(of(OLD).generate([0], max_new_tokens=1))
    for fields in ({"prompt": [A] * 250}, {"regex": "(", "return_logprob": True}):
        for each in completes(of(OLD).generate(n=2, **fields)):
            assert (each.finish_reason, each.output_ids) == ("abort", expected.output_ids)
            assert (each.prompt_tokens, each.completion_tokens) == (1, 1)
            assert not each.HasField("output_logprobs")
    assert completes(of(OLD).generate(regex="(", max_new_tokens=0))[0].output_ids == [0]


@pytest.mark.parametrize("name", [SMG, OLD])
def test_an_object_closes_after_its_listed_properties(of, name):
    schema = '{"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}'
    eager_for_more = {str(ord(",")): 99, str(ord("}")): 50, str(EOS): 50}
    call = of(name).generate(json_schema=schema, logit_bias=eager_for_more, max_new_tokens=99)
    assert json.loads(bytes(completes(call)[0].output_ids[:-1])) == {"a": 1}


def test_old_scoring_may_start_at_the_prompts_end(of, greedy):
    (answer,) = completes(of(OLD).generate(return_logprob=True, logprob_start_len=len(PROMPT)))
    assert answer.output_ids == greedy and not answer.HasField("input_logprobs")


@pytest.mark.parametrize(("name", "served_name"), [(SMG, ""), (OLD, "tiny")])
def test_model_info_is_that_of_the_last_release(of, name, served_name):
    model = upstream.rpc.SglangSchedulerStub(of(name).channel).GetModelInfo(
        upstream.pb.GetModelInfoRequest()
    )
    assert (model.served_model_name, model.architectures) == (served_name, ["LlamaForCausalLM"])
    assert (model.num_labels, model.id2label_json) == (2, '{"0": "LABEL_0", "1": "LABEL_1"}')


def test_smg_loads_always_have_a_disaggregation_section(of):
    (load,) = of(SMG).stub.GetLoads(upstream.pb.GetLoadsRequest()).loads
    assert load.disaggregation.mode == "null"
