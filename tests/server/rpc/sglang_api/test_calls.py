"""Batches, aborts, rules and the journal."""

import urllib.request

from grpc import StatusCode

from sglang_scheduler import Rule
from tests.support.servers import eventually
from tests.support.sglang_api import (
    answer,
    batch,
    error,
    frames,
    many,
    pb,
    request,
    served,
    status,
)

STALL = Rule(text="abcdef", stall_after_tokens=1)


def abort(server, **fields):
    return server.stub.Abort(pb.AbortRequest(**fields)).success


def test_each_prompt_of_a_batch_has_its_own_values_and_its_own_fate(sim):
    limits = many(*({"temperature": 0, "max_new_tokens": count} for count in (3, 1, 2)))
    message = request(None, text=many("one", "", "three"), rid="b", stream=True)
    message.MergeFrom(pb.GenerateRequest(sampling_params=limits, return_logprob=many(0, 0, 1)))
    items = list(sim.stub.Generate(message))
    (failure,) = [item.error for item in items if item.HasField("error")]
    assert (failure.index, failure.error.code, failure.error.retryable) == (1, 400, False)
    last = {item.frame.index: item.frame for item in items if item.frame.HasField("index")}
    assert {
        i: (f.meta_info.id, f.meta_info.HasField("output_token_logprobs")) for i, f in last.items()
    } == {0: ("b_0", False), 2: ("b_2", True)}
    calls = [(call.request_id, call.prompt, call.outcome) for call in sim.admin.journal]
    assert calls == [("b_0", "one", "finished"), ("b_1", "", "error"), ("b_2", "three", "finished")]
    assert last[0].text == answer(sim, "one", max_new_tokens=3).text
    assert last[2].text == answer(sim, "three", max_new_tokens=2).text


def test_leaving_a_batch_frees_all_its_prompts(sim):
    sim.stub.PauseGeneration(pb.PauseGenerationRequest())
    call = sim.stub.Generate(request(None, **batch([1], [2], [3])))
    eventually(lambda: sim.worker.engine.load.waiting == 3)
    call.cancel()
    eventually(lambda: [each.outcome for each in sim.admin.journal] == ["cancelled"] * 3)
    eventually(lambda: sim.worker.engine.load.waiting == 0)


def test_abort_ends_every_call_with_exactly_that_id(sim):
    sim.admin.script(STALL)
    *twins, other = calls = [
        sim.stub.Generate(request(rid=rid, stream=True)) for rid in ("job", "job", "job-1")
    ]
    assert [next(call).frame.text for call in calls] == ["a"] * 3
    assert (abort(sim, rid="jo"), abort(sim, rid="job")) == (False, True)
    assert [error(call, 499) for call in twins] == ["the request was aborted"] * 2
    assert not other.done() and abort(sim, abort_all=True)
    error(other, 499)
    for fields in ({}, {"rid": "job", "abort_all": True}):
        assert status(sim.stub.Abort, pb.AbortRequest(**fields)).startswith("rid, abort_all: ")


def test_a_full_queue_may_be_retried(sim):
    sim.admin.set_state(max_queued_requests=0, max_running_requests=1)
    sim.stub.PauseGeneration(pb.PauseGenerationRequest())
    call = sim.stub.Generate(request(None, **batch([1], [2])))
    failure = next(call).error
    assert (failure.index, failure.error.code, failure.error.retryable) == (1, 503, True)
    call.cancel()


def test_rules_choose_the_frames_and_the_faults(sim):
    def run(**rule):
        sim.admin.script(Rule(text="abcd", **rule))
        return sim.stub.Generate(request(stream=True))

    assert [frame.text for frame in frames(run(chunks=(3,)))] == ["abc", "abcd"]
    assert [frame.text for frame in frames(run(cut_after_tokens=2))] == ["a", "ab"]
    *_, last, again = frames(run(repeat_index=0))
    assert (last.text, last.output_ids) == (again.text, again.output_ids) and last.text == "abcd"
    stray, first, *_ = frames(run(unknown_index=7))
    assert (stray.index, first.HasField("index"), first.text) == (7, False, "a")
    first, failure = run(error=429, message="slow down", fail_after_tokens=1)
    assert (first.frame.text, failure.error.error.code) == ("a", 429)
    assert failure.error.error.message == "slow down"
    assert run(status="DATA_LOSS").code() is StatusCode.DATA_LOSS
    sim.admin.script(Rule(unhealthy=True))
    assert not sim.stub.HealthCheck(pb.HealthCheckRequest()).healthy


def test_the_journal_has_the_message_and_the_id_that_was_made_up(sim):
    frame = answer(sim, "Hi")
    (call,) = sim.admin.journal
    assert (call.request_id, call.prompt) == (frame.meta_info.id, "Hi")
    assert call.request["text"] == {"one": "Hi"}


def test_only_exact_quirks_keep_an_empty_id(sim, exact):
    assert answer(sim, rid="").meta_info.id and answer(exact).meta_info.id
    assert answer(exact, rid="").meta_info.id == ""


def test_metrics_count_each_prompt():
    with served(enable_metrics=True, metrics_port=0) as server:
        frames(server.stub.Generate(request(None, **batch([1], [2]), ignore_eos=True)))
        with urllib.request.urlopen(f"http://127.0.0.1:{server.metrics_port}/metrics") as page:
            lines = page.read().decode().splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("sglang:num_requests_total")] == [
        "2.0"
    ]
