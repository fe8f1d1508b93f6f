"""What each rule does on the wire, seen through raw stubs."""

import contextlib
import json
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sglang_ref_server.worker import limits
from sglang_scheduler.proto.admin import admin_pb2, admin_pb2_grpc
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as ours
from tests.support import vllm
from tests.support.oracle import Oracle, largest_error
from tests.support.servers import eventually, serve
from tests.support.upstream import PROMPT, completes, pb, refusal, request, rpc

EOS = 258
SERVICE = "/sglang.grpc.scheduler.SglangScheduler"


@contextlib.contextmanager
def scripted(model="sim", **flags):
    with (
        serve(model, enable_admin=True, **flags) as server,
        grpc.insecure_channel(server.address) as channel,
        grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as own,
    ):
        admin = admin_pb2_grpc.AdminStub(own)
        raw = channel.unary_stream(f"{SERVICE}/Generate", None, ours.GenerateResponse.FromString)

        def script(*rules):
            for rule in rules:
                rule["outputs"] = [
                    {"text": each} if isinstance(each, str) else {"tokens": {"ids": each}}
                    for each in rule.pop("say", ())
                ]
            admin.SetScript(admin_pb2.SetScriptRequest(rules=rules))

        def journal(**wanted):
            return admin.ReadJournal(admin_pb2.ReadJournalRequest(**wanted), timeout=60).calls

        def start(prompt=PROMPT, timeout=60, **fields):
            return raw(request(prompt, **{"stream": True, **fields}).SerializeToString(), timeout)

        def outcomes(count):
            return [call.outcome for call in journal(ended=count)]

        stub = rpc.SglangSchedulerStub(channel)
        yield SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def shared():
    with scripted() as worker:
        yield worker


@pytest.fixture
def worker(shared):
    shared.admin.Reset(admin_pb2.ResetRequest())
    return shared


def spell(ids):
    return "".join("$" if token == EOS else chr(token) for token in ids)


def trace(call):
    """A stream in short: `0:ab` is a chunk, `0=stop` a complete, and the status comes last."""
    words = []
    with contextlib.suppress(grpc.RpcError):
        for each in call:
            if each.HasField("chunk"):
                words.append(f"{each.chunk.index}:{spell(each.chunk.token_ids)}")
            elif each.HasField("complete"):
                words.append(f"{each.complete.index}={each.complete.finish_reason}")
            else:
                words.append(f"error={each.error.http_status_code}")
    return " ".join([*words, call.code().name])


AB, WHOLE = {"say": ["ab"]}, {"stream": False}
CASES = [
    (AB, {}, "0:a 0:b 0:$ 0=stop OK", "finished"),
    ({"say": [b"ab"]}, {}, "0:a 0:b 0=stop OK", "finished"),
    ({"say": [""]}, {"regex": "x"}, "0:$ 0=stop OK", "finished"),
    (AB, {"max_new_tokens": 1}, "0:a 0=length OK", "finished"),
    (AB, {"stop": ["ab"]}, "0:ab 0=stop OK", "finished"),
    (AB, {"ignore_eos": True, "min_new_tokens": 9}, "0:a 0:b 0:$ 0=stop OK", "finished"),
    ({"say": ["abcde"], "chunks": [2, 0, 3]}, {}, "0:ab 0: 0:cde 0:$ 0=stop OK", "finished"),
    ({**AB, "chunks": [9]}, {"stream_interval": 2}, "0:ab$ 0=stop OK", "finished"),
    (
        {"say": ["ab", "x"], "interleave": [1, 1, 1, 7, 0]},
        {"n": 2},
        "1:x 1:$ 1=stop 0:a 0:b 0:$ 0=stop OK",
        "finished",
    ),
    ({**AB, "delay_s": 0.01, "chunk_delay_s": 0.01}, {}, "0:a 0:b 0:$ 0=stop OK", "finished"),
    ({"status": "UNAVAILABLE"}, {}, "UNAVAILABLE", "fault"),
    ({**AB, "status": "INTERNAL", "fail_after_tokens": 1}, {}, "0:a INTERNAL", "fault"),
    ({**AB, "status": "INTERNAL", "fail_after_tokens": 9}, {}, "0:a 0:b 0:$ INTERNAL", "fault"),
    ({**AB, "status": "INTERNAL", "fail_after_tokens": 1}, WHOLE, "INTERNAL", "fault"),
    ({**AB, "error": 429, "fail_after_tokens": 2}, {}, "0:a 0:b error=429 OK", "fault"),
    ({"say": ["abcd"], "chunks": [4], "cut_after_tokens": 3}, {}, "0:abc OK", "fault"),
    ({**AB, "cut_after_tokens": 3}, {}, "0:a 0:b 0:$ OK", "fault"),
    (
        {"say": ["a", "xyz"], "interleave": [0, 0, 1, 1], "cut_after_tokens": 4},
        {"n": 2},
        "0:a 0:$ 0=stop 1:x 1:y OK",
        "fault",
    ),
    ({**AB, "cut_after_tokens": 0}, WHOLE, "OK", "fault"),
    ({**AB, "repeat_index": 1}, {"n": 2, **WHOLE}, "0=stop 1=stop 1=stop OK", "fault"),
    ({"say": [""], "unknown_index": 5}, {}, "5:$ 0:$ 0=stop OK", "fault"),
    ({"status": "UNAVAILABLE"}, {"top_p": 7}, "INVALID_ARGUMENT", "error"),
]


@pytest.mark.parametrize(("rule", "fields", "expected", "outcome"), CASES)
def test_a_rule_shapes_the_stream(worker, rule, fields, expected, outcome):
    worker.script(dict(rule))
    assert trace(worker.start(**fields)) == expected
    assert worker.outcomes(1) == [outcome]
    eventually(lambda: worker.server.worker.engine.load.used_tokens == 0)


def test_the_first_rule_that_matches_wins_and_probes_never_count(worker):
    worker.script(
        {"request_id": "mine", "say": ["i"]},
        {"prompt": "Hello", "say": ["p"], "times": 1},
        {"prompt_prefix": "Hel", "nth": 3, "say": ["n"]},
        {"prompt_contains": "<|im_end|>", "say": ["c"]},
        {"prompt_ids_prefix": b"He", "say": ["t"]},
        {"say": ["-"]},
    )
    said = []
    for prompt, fields in [
        (b"Hello", {"request_id": "mine"}),
        *[(b"Hello", {})] * 3,
        ([1, EOS, 1], {}),
        (b"H", {}),
    ]:
        worker.stub.HealthCheck(pb.HealthCheckRequest())
        worker.stub.GetModelInfo(pb.GetModelInfoRequest())
        said += completes(worker.start(list(prompt), **fields))[0].output_ids[:1]
    assert spell(said) == "ipntc-"
    assert [call.rule for call in worker.journal()] == [0, 1, 2, 4, 3, 5]


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("how", ["finished", "aborted", "cancelled", "deadline", "reset"])
def test_a_stall_holds_until_something_ends_it(worker, how, after):
    worker.script({**AB, "stall_after_tokens": after})
    call = worker.start(request_id="s", timeout=0.5 if how == "deadline" else 60)
    if how == "deadline":
        assert worker.outcomes(1) == [how]
        return
    assert [(each.outcome, each.output_tokens) for each in worker.journal(stalled=1)] == [
        ("stalled", after)
    ]
    eventually(lambda: not worker.server.worker.engine.open_requests)  # The engine runs ahead.
    assert worker.stub.GetLoads(pb.GetLoadsRequest()).loads[0].num_running_reqs == 1
    assert "already running" in refusal(worker.start(request_id="s"))
    if how == "finished":
        assert worker.admin.ReleaseStalls(admin_pb2.ReleaseStallsRequest()).released == 1
        assert trace(call) == "0:a 0:b 0:$ 0=stop OK"
    elif how == "cancelled":
        call.cancel()
    else:
        if how == "reset":
            worker.admin.Reset(admin_pb2.ResetRequest())
        else:
            assert worker.stub.Abort(pb.AbortRequest(request_id="s")).success
        assert trace(call) == "0:a " * after + "0=abort OK"
    assert (
        (list(worker.journal()) == []) if how == "reset" else worker.outcomes(2) == [how, "error"]
    )


def test_a_dropped_connection_takes_its_other_calls_with_it(worker):
    worker.script({"nth": 1, "stall_after_tokens": 0}, {**AB, "drop_after_tokens": 1})
    bystander = worker.start()
    worker.journal(stalled=1)
    call = worker.start()
    assert trace(call) in ("0:a UNAVAILABLE", "UNAVAILABLE")  # A slow reader loses the chunk.
    assert trace(bystander) == "UNAVAILABLE"
    assert worker.outcomes(2) == ["cancelled", "fault"]


def test_health_fails_at_once_or_from_a_call_on(worker):
    def health():
        standard = health_pb2_grpc.HealthStub(worker.channel).Check(health_pb2.HealthCheckRequest())
        own = worker.stub.HealthCheck(pb.HealthCheckRequest()).healthy
        assert own == (standard.status == standard.SERVING)
        return own

    worker.script({"unhealthy": True}, dict(AB))
    assert not health()
    assert trace(worker.start()) == "0:a 0:b 0:$ 0=stop OK"
    worker.script({"unhealthy": True, "nth": 2})
    assert [health(), completes(worker.start()) and health()] == [True, True]
    assert completes(worker.start()) and not health()


def test_the_journal_has_what_arrived_and_is_bounded(worker, monkeypatch):
    monkeypatch.setattr(limits, "JOURNAL_CALLS", 2)
    monkeypatch.setattr(limits, "JOURNAL_CALL_BYTES", 500)
    metadata = [("x-trace", "7"), ("authorization", "secret")]
    for prompt in (PROMPT, PROMPT, [1] * 600):
        message = request(prompt, request_id="j", max_new_tokens=2, top_k=3, ignore_eos=True)
        completes(worker.stub.Generate(message, metadata=metadata))
    small, large = worker.journal(ended=3)
    assert (small.number, small.prompt, small.prompt_ids) == (2, "Hello world", PROMPT)
    assert json.loads(small.request_json)["sampling_params"]["top_k"] == 3
    assert small.metadata["x-trace"] == "7" and "authorization" not in small.metadata
    assert (large.request_id, large.request_json, large.output_tokens) == ("j", "", 2)


@pytest.mark.parametrize(
    "rule",
    [{"say": [[259]]}, {"say": [[]]}, {"say": ["a", [1]]}, {"status": "OK"}, {"nth": 0}],
)
def test_a_bad_rule_changes_nothing(worker, rule):
    worker.script(dict(AB))
    with pytest.raises(grpc.RpcError, match=r"rules\[1\]: (tokens|outputs|status|nth) "):
        worker.script({}, rule)
    assert trace(worker.start()) == "0:a 0:b 0:$ 0=stop OK"


def test_a_real_model_scores_what_it_is_made_to_say():
    with scripted("tiny") as worker:
        worker.script({"say": ["Δ!"]})
        (found,) = completes(worker.start(return_logprob=True, logprob_start_len=0))
        scores = Oracle(worker.server.deployment.tokenizer_folder).scores(
            [*PROMPT, *found.output_ids]
        )
    assert found.output_ids == [*"Δ!".encode(), EOS]
    assert largest_error(list(found.output_logprobs.token_logprobs), scores[-4:]) < 1e-5


def test_rules_under_other_protocols_and_for_embed():
    with scripted(protocol="vllm") as worker, vllm.connect(worker.server.address) as stub:
        worker.script({"prompt": "hi", **AB, "cut_after_tokens": 2})
        assert trace(stub.Generate(vllm.request("hi", stream=True))) == "0:a 0:b OK"
        with pytest.raises(grpc.RpcError, match="error cannot be sent"):
            worker.script({"error": 500})
    with scripted(protocol="sglang-0.5.6", is_embedding=True) as worker:
        worker.script(dict(AB), {"status": "RESOURCE_EXHAUSTED", "times": 1})
        message = pb.EmbedRequest(request_id="e", tokenized={"input_ids": PROMPT})
        assert worker.stub.Embed.future(message).code() is StatusCode.RESOURCE_EXHAUSTED
        worker.stub.Embed(message)
        assert worker.outcomes(2) == ["fault", "finished"]


def test_a_drain_lets_a_slow_script_finish_but_not_a_stall():
    with scripted() as worker:
        worker.script({"nth": 1, "stall_after_tokens": 0}, {**AB, "chunk_delay_s": 0.1})
        stalled = worker.start()
        worker.journal(stalled=1)
        next(slow := worker.start())
        worker.server.begin_drain()
        assert (trace(stalled), trace(slow)) == ("0=abort OK", "0:b 0:$ 0=stop OK")


def test_a_wait_on_the_journal_outlasts_a_reset(worker):
    waiting = worker.admin.ReadJournal.future(admin_pb2.ReadJournalRequest(ended=1), timeout=60)
    worker.journal()
    worker.admin.Reset(admin_pb2.ResetRequest())
    completes(worker.start())
    assert len(waiting.result().calls) == 1


def test_the_admin_service_is_off_by_default(tiny):
    with grpc.insecure_channel(tiny.address) as channel:
        call = admin_pb2_grpc.AdminStub(channel).Reset.future(admin_pb2.ResetRequest())
        assert call.code() is StatusCode.UNIMPLEMENTED
