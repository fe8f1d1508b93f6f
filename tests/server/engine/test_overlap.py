"""Overlap and the batch change how the engine works, and nothing that others can see."""

import queue
import random
import threading
from dataclasses import replace
from functools import partial

import pytest

from sglang_ref_server.engine.events import Decoded, Failure, Update
from sglang_ref_server.engine.job import Sample
from sglang_ref_server.engine.load import Suspension
from sglang_ref_server.engine.loop import Engine
from sglang_ref_server.engine.request import Request, Sampling, Stopping
from tests.support.counting import lines_run
from tests.support.paper_model import Bench
from tests.support.storms import storm

WAIT_S = 60


class LastToken:
    """A constraint whose mask tells which token it took last."""

    allowed, must_end, ended, is_throttled = b"start", False, False, False

    def copy(self):
        return LastToken()

    def advance(self, token_id):
        self.allowed = bytes([token_id])


class Recorded(Bench):
    """Gives requests features that look back at the output, and notes all that a step shows."""

    def __init__(self, plans_ahead, *pool, **limits):
        super().__init__(*pool, **limits)
        self.steps, self._rng, scheduler = [], random.Random(0), self.scheduler

        def plan(plan=scheduler.plan):
            result = plan()
            if plans_ahead:
                scheduler.plan_ahead()
            spans = [described(span) for span in result.spans]
            for sample, span in zip(scheduler._planner.step.steady, result.spans, strict=False):
                alone = sample.span(len(sample) - 1, len(sample))
                if sample.request.sampling.greedy_in_batch:  # This depends on the other samples.
                    alone.picks[0].sampling = span.picks[0].sampling
                assert alone == span
            copies = result.page_copies, result.state_copies
            self.steps.append((spans, copies, scheduler.load(), scheduler.take_cache_changes()))
            return result

        scheduler.plan = plan

    def add(self, prompt, **fields):
        sampling, stopping = fields["sampling"], fields["stopping"]
        features = [
            {},
            {"sampling": replace(sampling, repetition_penalty=2, penalises_prompt=True)},
            {"sampling": replace(sampling, greedy_in_batch=True)},
            {"stopping": replace(stopping, min_new_tokens=3, banned_before_min=frozenset([1]))},
            {"forced_outputs": ((1, 2, 3, 4), (5,))},
            {"processor": lambda _, output: output},
            {"constraint": LastToken()},
        ]
        return super().add(prompt, **fields | self._rng.choice(features))


def described(span):
    picks = [
        replace(pick, counts=dict(pick.penalised()), process=pick.process and pick.process(None))
        for pick in span.picks
    ]
    return repr(replace(span, picks=picks, pages_edition=None))


def told(bench, sent):
    untimed = lambda event: replace(event, timing=None) if isinstance(event, Update) else event  # noqa: E731
    in_order = (sorted(bench.of(one), key=lambda each: getattr(each, "index", 99)) for one in sent)
    return [[replace(untimed(event), request=None) for event in events] for events in in_order]


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.thorough) for seed in range(24, 300)]


@pytest.mark.parametrize("seed", [*range(24), *MORE_SEEDS])
def test_planning_ahead_and_quiet_tokens_change_no_plan_event_or_count(seed, monkeypatch):
    def run(plans_ahead):
        kinds = seed % 4 == 1, seed % 4 == 2, seed % 3 == 0
        bench, sent, _ = storm(seed, *kinds, make_bench=partial(Recorded, plans_ahead))
        return bench.steps, told(bench, sent), bench.scheduler.load()

    quick = run(True)
    monkeypatch.setattr(Sample, "next_notable_position", lambda _: 0)
    assert quick == run(False)


def test_a_steps_plain_tokens_are_one_event_until_a_sample_has_more_to_tell():
    bench = Bench()
    bench.add([1], new_tokens=9, n=3, stream_interval=1, logprobs=None)

    def step():
        bench.step()
        return [type(event).__name__ for event in bench.scheduler.take_events()]

    step()
    assert step() == ["Decoded"]
    bench.scheduler.name_weights("new")
    assert (step(), step()) == (["UsedVersion", *["Update"] * 3], ["Decoded"])
    bench.scheduler.suspend(Suspension.PAUSED, retract=True)
    bench.scheduler.resume(Suspension.PAUSED)
    assert step() == ["Update"] * 3  # Each has been preempted once more.


def test_planning_ahead_takes_work_out_of_the_next_plan():
    def lines(plans_ahead):
        bench = Bench()
        bench.add([1], new_tokens=20, n=16, logprobs=None)
        for _ in range(15):  # The next step but one needs a new block of draws.
            bench.step()
        plan = bench.scheduler.plan()
        if plans_ahead:
            bench.scheduler.plan_ahead()
        bench.scheduler.apply(plan, bench.runner.run(plan))
        return lines_run(bench.scheduler.plan)

    assert lines(True) < 0.7 * lines(False)


class Traced:
    """An engine with one request for three tokens, and the order of its steps and deliveries."""

    def __init__(self, overlaps=True, failing_step=None, failing_token=None, delay_s=0, **fields):
        bench = Bench(capacity={"is_asynchronous": True}, step_delay_s=delay_s)
        self.ahead = []
        self.trace, self.crashed, ended = [], threading.Event(), queue.Queue()

        def run(plan, run=bench.runner.run):
            self.trace.append("begin")
            self.ahead.append(plan.is_ahead)
            if self.trace.count("begin") == failing_step:
                raise MemoryError
            outcomes = run(plan)
            self.trace.append("end")
            return outcomes

        def deliver(events, _):
            for event in events:
                is_token = isinstance(event, Update | Decoded)
                if is_token and self.trace.count("token") + 1 == failing_token:
                    raise RuntimeError("the event loop is closed")
                if is_token or isinstance(event, Failure):
                    self.trace.append("token" if is_token else "failure")
                if isinstance(event, Failure) or (isinstance(event, Update) and event.finish):
                    ended.put(None)

        bench.runner.run = run
        engine = Engine(bench.scheduler, bench.runner, overlaps=overlaps)
        fields |= {"stopping": Stopping(max_new_tokens=3), "sampling": Sampling(temperature=0)}
        request = Request(request_id="", prompt=(1, 2), stream_interval=1, **fields)
        engine.post(lambda scheduler: scheduler.add(request))
        engine.start(deliver, lambda: (self.crashed.set(), ended.put(None)))
        ended.get(timeout=WAIT_S)
        engine.stop()


def test_a_token_goes_out_while_the_next_step_runs_and_the_last_one_at_once():
    traced = Traced()
    assert " ".join(traced.trace) == "begin end begin token end begin token end token"
    assert traced.ahead == [False, True, True]


@pytest.mark.parametrize(
    "why",
    [{"overlaps": False}, {"delay_s": 0.001}, {"processor": print}, {"constraint": LastToken()}],
)
def test_before_a_step_that_is_not_overlapped_the_last_token_goes_out(why):
    traced = Traced(**why)
    assert traced.trace == ["begin", "end", "token"] * 3
    assert not any(traced.ahead)


def test_a_step_that_fails_loses_no_token_of_the_step_before():
    trace = Traced(failing_step=2).trace
    assert [each for each in trace if each not in ("begin", "end")] == ["token", "failure"]


def test_a_failed_delivery_crashes_the_engine_and_is_no_fault_of_the_step():
    traced = Traced(failing_token=1)
    assert traced.crashed.is_set()
    assert traced.trace == ["begin", "end"] * 2


def test_the_events_of_a_command_with_an_answer_go_out_before_the_next_step():
    """Whoever has heard that a request was aborted may use its id again at once."""
    bench = Bench(capacity={"is_asynchronous": True})
    aborted, other = (
        Request(request_id=name, prompt=(1, 2), stopping=Stopping(max_new_tokens=4))
        for name in ("aborted", "other")
    )
    engine, trace, ended = Engine(bench.scheduler, bench.runner), [], threading.Event()

    def run(plan, run=bench.runner.run):
        trace.append("step")
        if len(trace) == 2:
            engine.call(lambda scheduler: scheduler.abort(aborted))
        return run(plan)

    def deliver(events, _):
        trace.extend(each.finish.reason for each in events if isinstance(each, Update))
        if "length" in trace:
            ended.set()

    bench.runner.run = run
    engine.post(lambda scheduler: (scheduler.add(aborted), scheduler.add(other)))
    engine.start(deliver, ended.set)
    ended.wait(WAIT_S)
    engine.stop()
    assert trace == ["step", "step", "abort", "step", "step", "length"]
