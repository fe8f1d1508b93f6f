"""What the client does for an engine that checks nothing, beyond the table of options."""

import gc
import json
import pickle
import subprocess
import sys
import threading

import pytest
from grpc import StatusCode

from sglang_scheduler import ContextLengthError, SchedulerClient, ServerError, UnsupportedError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import WAIT_S, A, chunk, complete, sample, status

OLD = "sglang-0.5.6"
LABELS = {"num_labels": 2, "id2label_json": '{"0": "LABEL_0", "1": "LABEL_1"}'}


def serve_model(server, folder=None, vocab_size=None, **fields):
    if vocab_size:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"vocab_size": vocab_size}))
    fields = {"model_path": str(folder or "m"), "is_generation": True, **fields}
    server.scripts["GetModelInfo"] = [pb.GetModelInfoResponse(vocab_size=128256, **fields)]
    server.play(*sample([A]))


def test_the_vocabulary_is_learnt_once_and_again_before_a_refusal(server, connect, tmp_path):
    client = connect(protocol=OLD)
    serve_model(server, tmp_path / "small", 100)
    client.generate([99])
    client.generate([99])
    assert [name for name, _ in server.calls] == ["GetModelInfo", "Generate", "Generate"]
    with pytest.raises(ValueError, match=r"prompt has the token id 100, .* 100 tokens") as refusal:
        client.generate([100])
    assert isinstance(refusal.value, ServerError) and len(server.requests()) == 2
    assert pickle.loads(pickle.dumps(refusal.value)).code is StatusCode.INVALID_ARGUMENT
    serve_model(server, tmp_path / "large", 101)
    client.generate([100])


def test_a_hub_name_is_looked_up_in_the_cache(server, connect, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    serve_model(server, tmp_path / "models--a--b/snapshots/1f", 100, model_path="a/b")
    connect(protocol=OLD).generate([200_000])  # Nothing names that commit yet.
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text("1f")
    with pytest.raises(ValueError, match="100 tokens"):
        connect(protocol=OLD).generate([100])


@pytest.mark.parametrize("protocol", ["sglang", OLD])
def test_a_stated_size_is_checked_and_survives_pickling(server, protocol):
    serve_model(server)
    with (
        SchedulerClient(server.address, protocol=protocol, vocab_size=100) as original,
        pickle.loads(pickle.dumps(original)) as client,
    ):
        client.generate([99])
        with pytest.raises(ValueError, match="token id 100"):
            client.generate([100])
    with pytest.raises(ValueError, match="vocab_size must be from 1"):
        SchedulerClient(server.address, vocab_size=0)


def test_an_outage_is_not_taken_for_a_model_that_tells_nothing(server, connect, tmp_path):
    client = connect(protocol=OLD, max_retries=0)
    server.scripts["GetModelInfo"] = [status(StatusCode.UNAVAILABLE)]
    with pytest.raises(ServerError, match="UNAVAILABLE"):
        client.generate([100])
    serve_model(server, tmp_path, 100)
    with pytest.raises(ValueError, match="token id 100"):
        client.generate([100])


def test_a_failed_model_info_leaves_the_guard_on(server, connect, tmp_path):
    client = connect(protocol=OLD)
    server.scripts["GetModelInfo"] = [status(StatusCode.INTERNAL)]
    server.play(*sample([A]))
    client.generate([99])
    serve_model(server, tmp_path, 100)
    with pytest.raises(ValueError, match="token id 100"):
        client.generate([100])
    server.scripts["GetModelInfo"] = [status(StatusCode.INTERNAL)]
    with pytest.raises(ValueError, match="token id 100"):
        client.generate([100])


def test_only_the_models_own_task_is_sent(server, connect, tmp_path):
    client = connect(protocol=OLD)
    server.scripts["Embed"] = [pb.EmbedResponse(embedding=[1])]
    serve_model(server, architectures=["LlamaForCausalLM"])
    with pytest.raises(UnsupportedError, match="embed on m, which is a generating model"):
        client.embed([1])
    serve_model(server, tmp_path, 100, architectures=["BertModel"], max_req_input_len=10)
    assert client.embed([99] * 16) == [1]
    with pytest.raises(ContextLengthError, match="17 tokens, but the limit is 16"):
        client.embed([1] * 17)
    with pytest.raises(ValueError, match="inputs has the token id 100"):
        client.embed([100])
    with pytest.raises(UnsupportedError, match=r"generate on .* an embedding model"):
        client.generate([1])
    assert (len(server.requests("Embed")), server.requests()) == (1, [])


def test_a_mock_that_only_names_its_model_may_generate(server, connect):
    serve_model(server, is_generation=False)
    assert connect(protocol=OLD).generate([A]).completions[0].token_ids == [A]


@pytest.mark.parametrize(
    ("architecture", "generates", "labels"),
    [
        ("LlamaForCausalLM", True, 0),
        ("BertModel", False, 0),
        ("BertForSequenceClassification", False, 2),
    ],
)
def test_the_engines_defaults_are_put_right(server, connect, architecture, generates, labels):
    serve_model(server, architectures=[architecture], max_req_input_len=10, **LABELS)
    info = connect(protocol="sglang-smg").model_info()
    assert (info.is_generation, info.num_labels, len(info.labels)) == (generates, labels, labels)
    assert (info.served_model_name, info.max_req_input_len) == ("m", 9)


def test_a_bare_abort_of_a_long_prompt_gives_the_limit(server, connect):
    serve_model(server, max_req_input_len=3)
    server.play(complete([198], "abort"))
    with pytest.raises(ContextLengthError) as failure:
        connect(protocol=OLD).generate([1, 2, 3])
    assert (failure.value.code, failure.value.limit) == (StatusCode.ABORTED, 2)


def test_loads_are_read_only_where_they_are_answered(server, connect):
    server.scripts["GetLoads"] = [pb.GetLoadsResponse(loads=[{"disaggregation": {"mode": "null"}}])]
    with pytest.raises(UnsupportedError, match="GetLoads"):
        connect(protocol=OLD).loads()
    assert not server.calls
    assert connect(protocol="sglang-smg").loads()[0].disaggregation is None


def test_an_adapters_id_is_never_taken_from_an_earlier_answer(server, connect):
    client = connect(protocol=OLD)
    server.play(*sample([A]))
    for lora_id in ("1f", "2e"):
        info = pb.GetServerInfoResponse()
        info.server_args.update(
            {"enable_lora": True, "lora_paths": [{"lora_name": "a", "lora_id": lora_id}]}
        )
        server.scripts["GetServerInfo"] = [info]
        client.generate([A], lora_id="a")
    assert [request.lora_id for request in server.requests()] == ["1f", "2e"]


@pytest.mark.parametrize(
    ("option", "limit", "make"),
    [
        ("logit_bias", 1024, lambda count: {"logit_bias": dict.fromkeys(range(count), 1)}),
        (
            "stop_token_ids",
            120,
            lambda count: {"stop_token_ids": range(count), "min_new_tokens": 1},
        ),
    ],
)
def test_vllms_tables_are_not_overfilled(connect, option, limit, make):
    client = connect(protocol="vllm")
    with pytest.raises(ServerError, match="UNIMPLEMENTED"):  # It was sent.
        client.generate([A], **make(limit))
    with pytest.raises(UnsupportedError, match=option):
        client.generate([A], **make(limit + 1))


@pytest.fixture
def aborted(server):
    server.scripts["Abort"] = [pb.AbortResponse(success=True)]
    server.play(chunk([A]), server.hang)
    return lambda: [request.request_id for request in server.requests("Abort")]


@pytest.mark.parametrize(("n", "count"), [(1, 0), (3, 3), (25, 10)])
def test_leaving_aborts_each_sample_and_no_longer_id(connect, aborted, n, count):
    with connect(protocol=OLD).stream([A], n=n, request_id="job") as stream:
        next(stream)
    assert aborted() == [f"job-{index}" for index in range(count)]
    stream.close()
    assert len(aborted()) == count


def test_leaving_aborts_a_lone_sample_with_a_random_id(connect, aborted):
    with connect(protocol=OLD).stream([A]) as stream:
        next(stream)
    assert aborted() == [stream.request_id]


def test_closing_the_client_aborts_the_samples(connect, aborted):
    client = connect(protocol=OLD)
    stream = client.stream([A], n=2, request_id="job")
    next(stream)
    client.close()
    assert aborted() == ["job-0", "job-1"]
    with pytest.raises(ServerError, match="CANCELLED"):
        stream.result()


def test_a_failed_stream_aborts_the_samples(server, connect, aborted):
    server.play(chunk([A]), status(StatusCode.DEADLINE_EXCEEDED))
    client = connect(protocol=OLD)
    stream = client.stream([A], n=2, request_id="job")
    with pytest.raises(ServerError, match="DEADLINE_EXCEEDED"):
        stream.result()
    client.close()
    assert aborted() == ["job-0", "job-1"]


def test_dropping_a_stream_aborts_the_samples(connect, aborted):
    client = connect(protocol=OLD)
    next(client.stream([A], n=2, request_id="job"))
    gc.collect()
    client.close()
    assert aborted() == ["job-0", "job-1"]


def test_dropping_a_stream_does_not_wait_for_the_server(server, connect, aborted):
    """The collector may run in gRPC's own thread, where a wait would never end."""
    client, dropped = connect(protocol=OLD), threading.Event()
    server.scripts["Abort"].insert(0, lambda _: dropped.wait(WAIT_S))
    next(client.stream([A], n=2, request_id="job"))
    gc.collect()
    dropped.set()
    client.close()
    assert aborted() == ["job-0", "job-1"]


def test_a_retry_is_sent_after_the_aborts_of_its_id(server, connect, aborted):
    client = connect(protocol=OLD)
    next(client.stream([A], n=2, request_id="job"))
    gc.collect()
    server.play(*sample([A]))
    client.generate([A], request_id="job")
    assert [name for name, _ in server.calls][-3:] == ["Abort", "Abort", "Generate"]


EXITING = """
import os, sys
from sglang_scheduler import SchedulerClient

client = SchedulerClient(sys.argv[1], protocol="sglang-0.5.6")
kept, inherited = (client.stream([1], n=2, request_id=name) for name in ("kept", "inherited"))
next(kept), next(inherited)
getpid, os.getpid = os.getpid, lambda: 0  # A real fork could hang in gRPC.
del inherited
os.getpid = getpid
"""


def test_a_stream_is_aborted_at_exit_but_not_by_a_fork(server, aborted):
    subprocess.run([sys.executable, "-c", EXITING, server.address], check=True)
    assert aborted() == ["kept-0", "kept-1"]


def test_a_stream_that_ran_to_its_end_aborts_nothing(server, connect, aborted):
    server.play(*sample([A]))
    with connect(protocol=OLD).stream([A]) as stream:
        stream.result()
    assert aborted() == []


@pytest.mark.parametrize(
    "ending",
    [
        pb.GenerateResponse(error={"message": "Request aborted", "http_status_code": "499"}),
        status(StatusCode.INTERNAL, "Request aborted"),
    ],
    ids=["in band", "status"],
)
def test_an_error_that_answers_our_abort_is_no_error(server, connect, aborted, ending):
    server.play(chunk([A]), ending)
    client = connect(protocol=OLD)
    with pytest.raises(ServerError, match="Request aborted"):
        client.stream([A]).result()
    with client.stream([A]) as stream:
        client.abort(stream.request_id)
        assert stream.result().completions[0].finish_reason == "abort"


@pytest.mark.parametrize(
    ("protocol", "sent"), [("sglang", []), ("sglang-smg", [0, 0]), (OLD, [0, 0])]
)
def test_an_engine_gets_a_segment_for_each_token(server, connect, protocol, sent):
    serve_model(server, is_generation=False)
    server.scripts["Embed"] = [pb.EmbedResponse(embedding=[1])]
    connect(protocol=protocol).embed([5, 6])
    assert list(server.requests("Embed")[0].token_type_ids) == sent
