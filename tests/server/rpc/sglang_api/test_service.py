"""The RPCs beside Generate, and who may call them."""

import math

import grpc
import pytest
import trustme
from click.testing import CliRunner
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from sglang_ref_server.cli import main
from sglang_scheduler import Rule
from tests.support.servers import serve
from tests.support.sglang_api import (
    SglangServiceStub,
    answer,
    frames,
    many,
    pb,
    request,
    served,
    status,
)

SERVICE = "sglang.api.v1.SglangService"
LABELS = [32, 101, 116]
SCORE = {
    "query": {"text": "Hello"},
    "items": {"texts": {"items": [" wor", " th"]}},
    "label_token_ids": {"one": {"ids": LABELS}},
}


def test_the_information_describes_the_server():
    with served(served_model_name="m", context_length=99, max_total_tokens=160) as server:
        model = server.stub.GetModelInfo(pb.GetModelInfoRequest())
        info = server.stub.GetServerInfo(pb.GetServerInfoRequest())
        (card,) = server.stub.ListModels(pb.ListModelsRequest()).models
        assert server.stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert (model.model_path, model.served_model_name, model.is_generation) == ("sim", "m", True)
    assert model.tokenizer_path == info.tokenizer_path == server.deployment.tokenizer_path
    assert (info.max_context_length, info.max_total_num_tokens) == (99, 160)
    assert (info.deployment_info.page_size, info.disaggregation_mode) == (16, "null")
    assert (card.id, card.max_model_len) == ("m", 99)


def test_detokenize_skips_special_and_unknown_ids(sim):
    ids = [*"né".encode(), sim.deployment.metadata.eos_token_ids[0], 10**6, 33]
    assert sim.stub.Detokenize(pb.DetokenizeRequest(tokens=ids)).text == "né!"
    assert status(sim.stub.Detokenize, pb.DetokenizeRequest(tokens=[-1])).startswith("tokens: ")


def test_scores_are_the_labels_probabilities_after_each_item(sim):
    def expected(text):
        meta = answer(sim, text, return_logprob=True, token_ids_logprob={"ids": LABELS}).meta_info
        return [entry.logprob for entry in meta.output_token_ids_logprobs[0].row.entries]

    def score(**fields):
        reply = sim.stub.OpenAiScore(pb.OpenAiScoreRequest(**SCORE | fields))
        return reply, [row.items[:] for row in reply.scores.matrix.values]

    logprobs = [expected("Hello wor"), expected("Hello th")]
    reply, rows = score(return_token_logprobs=True, model="m")
    assert [row.items[:] for row in reply.token_logprobs] == logprobs
    assert rows == [[*map(math.exp, row)] for row in logprobs] and rows[0] != rows[1]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("m", 17, 17)
    roots = [math.sqrt(each) for each in rows[0]]
    softened = score(apply_softmax=True, temperature=2)[1][0]
    assert softened == pytest.approx([each / sum(roots) for each in roots])
    assert score(query={"text": " wor"}, items={"text": "Hello"}, item_first=True)[1] == rows[:1]
    as_ids = {"token_ids": {"items": [{"ids": b" wor"}, {"ids": b" th"}]}}
    assert score(query={"token_ids": {"ids": b"Hello"}}, items=as_ids)[1] == rows
    assert score(label_token_ids=many({"ids": [32]}, {"ids": [116]}))[1] == [
        rows[0][:1],
        rows[1][2:],
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"query": {"token_ids": {"ids": [1]}}},
        {"label_token_ids": None},
        {"label_token_ids": many({"ids": [1]})},
        {"label_token_ids": {"one": {"ids": [10**6]}}},
        {"temperature": 0},
        {"return_pooled_hidden_states": True},
    ],
    ids=str,
)
def test_a_bad_score_request_is_refused_by_name(sim, fields):
    assert status(sim.stub.OpenAiScore, pb.OpenAiScoreRequest(**SCORE | fields)).startswith(*fields)


def test_abort_ends_a_score_request(sim):
    sim.admin.script(Rule(stall_after_tokens=0))
    call = sim.stub.OpenAiScore.future(pb.OpenAiScoreRequest(rid="s", **SCORE))
    sim.admin.journal.wait_for(2, "stalled")
    assert sim.stub.Abort(pb.AbortRequest(rid="s")).success
    assert call.code() is StatusCode.ABORTED


def test_a_missing_method_says_why():
    names = [method.name for method in pb.DESCRIPTOR.services_by_name["SglangService"].methods]
    with served(enable_admin=False) as server:
        for name in names[names.index("PauseGeneration") : names.index("StartProfile")]:
            method = server.channel.unary_unary(f"/{SERVICE}/{name}")
            reason = status(method, b"", StatusCode.UNIMPLEMENTED)
            assert reason == f"{name} is served only with --enable-admin"
        method = server.channel.unary_stream(f"/{SERVICE}/OpenAiStreamCompletions")
        assert "not serve OpenAiStreamCompletions" in status(method, b"", StatusCode.UNIMPLEMENTED)


def test_exact_quirks_leave_no_reflection_and_no_standard_health(sim, exact):
    def reflect(server):
        stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
        return stub.ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        )

    def check(server):
        return health_pb2_grpc.HealthStub(server.channel).Check.future(
            health_pb2.HealthCheckRequest()
        )

    (listed,) = reflect(sim)
    assert SERVICE in [service.name for service in listed.list_services_response.service]
    assert check(sim).result().status == health_pb2.HealthCheckResponse.SERVING
    assert reflect(exact).code() is check(exact).code() is StatusCode.UNIMPLEMENTED


def test_tls_and_the_key_guard_every_method(tmp_path):
    authority, pem = trustme.CA(), str(tmp_path / "both.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with (
        serve("sim", protocol="sglang-api-v1", tls_cert=pem, tls_key=pem, api_key="k") as server,
        grpc.secure_channel(server.address, credentials) as channel,
    ):
        stub = SglangServiceStub(channel)
        assert frames(stub.Generate(request(), metadata=[("authorization", "Bearer k")]))
        status(stub.Generate, request(), StatusCode.UNAUTHENTICATED)
        status(channel.unary_unary(f"/{SERVICE}/OllamaTags"), b"", StatusCode.UNAUTHENTICATED)


def test_only_this_protocol_has_incremental_streaming():
    result = CliRunner().invoke(main, ["--model-path", "sim", "--incremental-streaming-output"])
    assert result.exit_code == 2 and "needs --protocol sglang-api-v1" in result.stderr
