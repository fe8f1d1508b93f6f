"""The habits of real engines mislead no check: stale figures, hangs and unchecked values."""

import threading

import pytest
from grpc import StatusCode

from sglang_scheduler.proto.sglang import common_pb2
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.client.conformance.proxy import (
    Refusal,
    again,
    at,
    ignores,
    on,
    params,
    proxy,
    put,
    refuses,
    replies,
    stream,
)
from tests.client.conformance.running import run_one, target_at

FREEING = ("abort/cancel-frees-the-work", "abort/deadline-frees-the-work")
BUSY_FLUSH = "cache/flush-is-refused-while-busy"
CHUNK = pb.GenerateResponse(chunk={"token_ids": [1]})
no_loads = replies("GetLoads", at("loads", put(num_running_reqs=0, num_waiting_reqs=0)))


def run(sim, name, tampering, **settings):
    with proxy(sim.address, tampering) as address:
        return run_one(name, address, **{"settle_s": 0.05, "flush_cache": True, **settings})


class SnapshotEngine:
    """Renews its load figures only every 15 steps, and takes none without a request.

    Its long requests never end, and a flush always succeeds.
    """

    def __init__(self, frees):
        self.frees, self.running, self.shown, self.polls = frees, {}, 0, 0

    def __call__(self, call):
        if call.method == "GetLoads":
            # A poll stands for four steps of whatever runs.
            self.polls += bool(self.running)
            if self.running and self.polls % 4 == 0:
                self.shown = len(self.running)
            return [pb.GetLoadsResponse(loads=[{"num_running_reqs": self.shown}])]
        if call.method == "FlushCache":
            return [common_pb2.FlushCacheResponse(success=True)]
        if call.method == "Generate" and call.request.stream:
            return self.long(call)
        if call.method == "Generate" and call.params.max_new_tokens >= 15:
            self.shown = len(self.running)
        return call.forward()

    def long(self, call):
        name, left = call.request.request_id, threading.Event()
        self.running[name] = True
        if self.frees:
            call.at_end(lambda: self.running.pop(name))
        call.at_end(left.set)
        while not left.wait(0.001):
            yield CHUNK


@pytest.mark.parametrize("name", FREEING)
@pytest.mark.parametrize(("frees", "outcome"), [(True, "passed"), (False, "failed")])
def test_stale_figures_change_no_verdict(sim, name, frees, outcome):
    result = run(sim, name, SnapshotEngine(frees), settle_s=0.2)
    assert result.outcome == outcome, result.message


def test_stale_figures_hide_no_flush_during_a_request(sim):
    assert "FlushCache during a request" in run(sim, BUSY_FLUSH, SnapshotEngine(True)).message


def test_a_refused_flush_needs_no_figures(sim):
    assert run(sim, BUSY_FLUSH, no_loads).outcome == "passed"


def test_a_flush_that_comes_a_moment_too_soon_is_tried_again(sim):
    is_later = again()
    refused = [common_pb2.FlushCacheResponse(success=False)]
    tampering = on("FlushCache", lambda call: refused, lambda call: not is_later(call))
    assert run(sim, "cache/flush-empties-it", tampering, settle_s=60).outcome == "passed"


@pytest.mark.parametrize("name", FREEING)
@pytest.mark.parametrize(
    ("tampering", "words"),
    [
        (no_loads, "never counted the request"),
        (on("GetLoads", refuses(StatusCode.UNIMPLEMENTED, "")), "does not implement GetLoads"),
    ],
)
def test_freeing_that_cannot_be_seen_is_skipped(sim, name, tampering, words):
    result = run(sim, name, tampering)
    assert result.outcome == "skipped"
    assert words in result.message


def test_a_check_aborts_the_long_requests_that_it_leaves(sim):
    seen = {"Generate": set(), "Abort": set()}

    def tampering(call):
        if call.method == "Abort" or (call.method == "Generate" and call.request.stream):
            seen[call.method].add(call.request.request_id)
        return call.forward()

    run(sim, FREEING[0], tampering)
    assert seen["Abort"] == seen["Generate"] != set()


@pytest.mark.parametrize("pause_s", [None, 0.01], ids=["silent", "running"])
def test_a_stream_that_an_abort_leaves_open_fails_before_its_deadline(sim, pause_s):
    def hangs(call):
        left = threading.Event()
        call.at_end(left.set)
        yield CHUNK
        while not left.wait(pause_s):
            yield CHUNK

    tampering = on("Generate", hangs, lambda call: call.request.stream)
    assert "it stays open" in run(sim, "abort/ends-the-stream", tampering, timeout_s=9999).message


def test_a_long_request_gets_more_than_one_timeout(sim):
    allowed = {}

    def tampering(call):
        allowed[call.params.max_new_tokens] = call.time_remaining()
        return call.forward()

    for name in ("limits/max-new-tokens", "limits/output-ends-with-the-context"):
        assert run(sim, name, on("Generate", tampering), timeout_s=1000).outcome == "passed"
    assert allowed[7] < 1100 < 1800 < allowed[64]


def test_leaving_out_the_temperature_when_greedy_is_no_fault(sim):
    tampering = params(put(temperature=1), lambda call: call.params.top_k == 1)
    assert run(sim, "logprobs/temperature-rule", tampering).outcome == "passed"


def test_a_server_that_ignores_bias_fails_no_check_that_only_borrows_it(sim):
    result = run(sim, "stream/chunks-are-incremental", ignores("logit_bias"))
    assert result.outcome == "skipped"
    assert "logit_bias, which the server ignores" in result.message


def test_one_lost_call_does_not_settle_whether_bias_works(sim):
    is_later = again()

    def tampering(call):
        return ignores("logit_bias")(call) if is_later(call) else []

    with proxy(sim.address, on("Generate", tampering)) as address, target_at(address) as target:
        assert [target.obeys_bias(), target.obeys_bias()] == [True, False]


def test_chunks_that_a_busy_server_joined_hide_no_fault(sim):
    def last_step_only(messages):
        *chunks, last = messages
        if len(last.complete.output_ids) <= 5:
            return [pb.GenerateResponse(chunk={"token_ids": last.complete.output_ids}), last]
        put(output_ids=chunks[-1].chunk.token_ids, completion_tokens=1)(last.complete)
        return messages

    name = "usage/streamed-complete-has-the-total"
    assert "expected: 48" in run(sim, name, stream(last_step_only)).message


@pytest.mark.parametrize(
    ("details", "failed"),
    [
        ("Tokenized input must be provided", []),
        ("Traceback (most recent call last): tokenized", ["error-has-no-traceback"]),
        ("bad request", ["error-names-the-field"]),
    ],
)
def test_a_server_that_checks_no_values_is_judged_by_another_refusal(sim, details, failed):
    def tampering(call):
        if not call.request.HasField("tokenized"):
            raise Refusal(StatusCode.INVALID_ARGUMENT, details)
        call.params.top_p = 1
        return call.forward()

    names = ("status-is-invalid-argument", "error-names-the-field", "error-has-no-traceback")
    results = {
        name: run(sim, f"validation/{name}", on("Generate", tampering), protocol="sglang-smg")
        for name in (*names, "top-p")
    }
    assert [name for name in results if results[name].outcome != "passed"] == [*failed, "top-p"]


@pytest.mark.parametrize(
    "name", ["stops/min-new-tokens", "stops/string-across-tokens", "sampling/zeros-mean-defaults"]
)
def test_what_kills_an_engine_without_checks_or_a_tokenizer_waits_for_a_flag(sim, name):
    bare = replies("GetServerInfo", lambda r: r.server_args.update({"skip_tokenizer_init": True}))
    assert "it needs --risky" in run(sim, name, bare, protocol="sglang-smg").message
    assert run(sim, name, bare, protocol="sglang-smg", risky=True).outcome == "passed"
