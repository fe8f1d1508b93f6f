"""One request's size, slowness or failure does not reach the others."""

import signal
import subprocess

import grpc
import pytest
import torch
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sglang_ref_server.engine.events import Token
from sglang_ref_server.grammar import compiler
from sglang_ref_server.model.llama.model import LlamaModel
from sglang_ref_server.worker import limits
from tests.support.answers import ask, ask_together
from tests.support.answers import request as scored
from tests.support.paper_model import Bench
from tests.support.servers import engine_held, eventually, serve, spawn
from tests.support.upstream import completes, connect, pb, refusal, request

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def test_a_reader_that_stops_is_parked_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 64)
    fields = {"max_new_tokens": 3000, "ignore_eos": True, "temperature": 1, "seed": 1, "n": 2}
    with (
        serve("sim", max_total_tokens=3200, max_running_requests=2) as server,
        connect(server.address, SMALL_WINDOW) as stub,
    ):
        stalled = stub.Generate(request(stream=True, request_id="x" * 500, **fields))
        eventually(lambda: server.worker.engine.load.parked)
        generated = server.worker.engine.load.generated_tokens
        assert generated < 1000
        assert stub.GetLoads(pb.GetLoadsRequest()).loads[0].queues.paused == 2
        # It needs the parked request's running places, and its pages.
        expected = completes(stub.Generate(request(**fields)))
        assert server.worker.engine.load.generated_tokens == generated + 6000
        streamed = [[], []]
        for response in stalled:
            streamed[response.chunk.index] += response.chunk.token_ids
        assert streamed == [each.output_ids for each in expected]
        assert server.worker.engine.load.used_tokens == 0


def test_long_prompts_leave_room_for_a_short_one():
    bench = Bench(page_count=200, prefill_tokens_per_step=8)
    long = [bench.add([token] * 200) for token in (1, 2)]
    bench.step()
    short = bench.add([3] * 12, new_tokens=2)
    for _ in range(4):
        bench.step()
    assert len(bench.output(short)) == 2 and not any(map(bench.of, long))
    assert sum(len(span.token_ids) for span in bench.step().spans) == 8


def test_a_resting_constraint_sits_out_unless_it_is_alone():
    class Slow:
        allowed, must_end, ended, is_throttled = b"", False, False, True

        def copy(self):
            return self

        def advance(self, _):
            return None

    bench = Bench()
    slow, quick = bench.add([1], constraint=Slow()), bench.add([2])
    assert [len(bench.step().spans) for _ in range(7)] == [2] + [1] * 6
    assert [type(token) for each in (slow, quick) for token in bench.output(each)] == [Token] * 8


def test_a_grammar_that_compiles_for_too_long_is_refused_while_others_run(stub, monkeypatch):
    monkeypatch.setattr(compiler, "_TRIAL_S", 0)
    monkeypatch.setattr(compiler, "_SECONDS", 0.1)
    slow = stub.Generate(request(regex=r"\pL" * 100_000))
    assert completes(stub.Generate(request(max_new_tokens=2)))
    assert "regex: takes over 0.1 s to compile" in refusal(slow)


def test_a_step_that_runs_out_of_memory_fails_only_its_cause(monkeypatch):
    forward = LlamaModel.forward

    def greedy(model, spans):
        if any(13 in span.token_ids[:-1] for span in spans):
            torch.empty(1 << 60)
        return forward(model, spans)

    with serve() as server, connect(server.address) as stub:
        expected = ask(server, [1, 2], 5).ids
        monkeypatch.setattr(LlamaModel, "forward", greedy)
        with engine_held(server):
            calls = [
                stub.Generate(request(prompt, max_new_tokens=5)) for prompt in ([1, 2], [13, 2])
            ]
            eventually(lambda: server.worker.engine.open_requests == 2)
        assert completes(calls[0])[0].output_ids == expected
        assert "out of memory" in refusal(calls[1], StatusCode.RESOURCE_EXHAUSTED)


def test_logits_that_are_not_finite_fail_one_request_and_stay_out_of_the_cache(monkeypatch):
    with serve() as server, connect(server.address) as stub:
        (expected,) = ask_together(server, [scored([1, 2], 5)])
        with engine_held(server):
            good = stub.Generate(request([1, 2], max_new_tokens=5))
            forward = LlamaModel.forward

            def spoil(model, spans):
                hidden = forward(model, spans)
                hidden[-1] = torch.nan if spans[-1].token_ids[0] == 13 else hidden[-1]
                return hidden

            monkeypatch.setattr(LlamaModel, "forward", spoil)
            eventually(lambda: server.worker.engine.open_requests == 1)
            bad = stub.Generate(request([13] * 40, max_new_tokens=5))
            eventually(lambda: server.worker.engine.open_requests == 2)
        assert "not finite" in refusal(bad, StatusCode.INTERNAL)
        assert completes(good)[0].output_ids == expected.ids
        assert server.worker.engine.load.cached_pages == 0


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def test_oversized_fields_are_named(monkeypatch):
    with (
        serve("sim", logit_processor=("p=builtins:max",)) as server,
        connect(server.address) as stub,
    ):
        for depth in (limits.CUSTOM_PARAMS_DEPTH + 1, 60):
            message = request(custom_logit_processor="p")
            message.sampling_params.custom_params.update(nested(depth))
            assert "custom_params" in refusal(stub.Generate(message))
        monkeypatch.setattr(limits, "FIELD_BYTES", 2000)
        assert refusal(stub.Generate(request([1] * 2001))).startswith("tokenized: has 2004 bytes")
        assert refusal(stub.Generate(request(regex="a" * 2001))).startswith("sampling_params: has")
        assert completes(stub.Generate(request([1] * 20, input_embeds=[1] * 640, max_new_tokens=1)))


def test_a_dead_engine_ends_every_stream_the_health_and_the_process():
    flags = (
        "--model-path",
        "sim",
        "--sim-decode-ms",
        5,
        "--logit-processor",
        "die=tests.support.processors:die",
    )
    with (
        spawn(*flags, stderr=subprocess.PIPE) as process,
        connect(process.address) as stub,
        grpc.insecure_channel(process.address) as channel,
    ):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        calls = [stub.Generate(request(stream=True, ignore_eos=True)) for _ in range(3)]
        assert all(map(next, calls))
        calls.append(stub.Generate(request(custom_logit_processor="die")))
        for call in calls:
            with pytest.raises(grpc.RpcError, match="the engine crashed"):
                list(call)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        watch.cancel()
        log = process.communicate()[1]
    assert process.returncode == 1
    assert "the engine crashed: SystemExit" in log and "Traceback" not in log


def test_sigterm_under_load_lets_every_stream_finish():
    with (
        spawn("--model-path", "sim", "--sim-decode-ms", 2) as process,
        connect(process.address) as stub,
    ):
        fields = {"stream": True, "ignore_eos": True, "max_new_tokens": 100}
        calls = [stub.Generate(request([token], **fields)) for token in range(64)]
        assert all(map(next, calls))
        process.send_signal(signal.SIGTERM)
        assert {len(completes(call)[0].output_ids) for call in calls} == {100}
        assert process.wait() == 0
