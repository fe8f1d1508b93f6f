"""The engine's thread: what becomes of commands that raise, and of those that come too late."""

import queue
import threading

import pytest

from sglang_ref_server.cancellation import Cancelled
from sglang_ref_server.engine import probe
from sglang_ref_server.engine.events import Cause, Failure, Update
from sglang_ref_server.engine.loop import Engine, EngineStoppedError, FatalError
from sglang_ref_server.engine.request import Request, Stopping
from tests.support.paper_model import Bench

WAIT_S = 60


class Running:
    def __init__(self):
        bench = Bench()
        self.engine, self.runner = Engine(bench.scheduler, bench.runner), bench.runner
        self.events, self.crashed = queue.Queue(), threading.Event()
        self.engine.start(lambda events, _: list(map(self.events.put, events)), self.crashed.set)

    def outcome(self, prompt=(1, 2), **stopping):
        stopping = Stopping(max_new_tokens=3, **stopping)
        request = Request(request_id="r", prompt=prompt, stopping=stopping)
        self.engine.post(lambda scheduler: scheduler.add(request))
        while not isinstance(event := self.events.get(timeout=WAIT_S), Update | Failure):
            pass
        return event


@pytest.fixture
def running():
    running = Running()
    yield running
    running.engine.stop()


def raising(error):
    def command(_):
        raise error

    return command


@pytest.mark.parametrize("error", [ValueError("no"), MemoryError()])
def test_a_commands_exception_reaches_its_caller_and_the_engine_goes_on(running, error):
    assert running.engine.call(raising(error)).exception(WAIT_S) is error
    assert len(running.outcome().tokens) == 3
    assert not running.crashed.is_set()


def test_a_request_that_cannot_be_added_fails_alone(running):
    failure = running.outcome(strings=("needs a tokenizer",))
    assert (type(failure), failure.cause) == (Failure, Cause.INTERNAL)
    assert running.engine.call(lambda scheduler: scheduler.idle).result(WAIT_S)
    assert len(running.outcome().tokens) == 3


@pytest.mark.parametrize(("send", "error"), [("call", FatalError()), ("post", ValueError())])
def test_a_crash_fails_the_commands_behind_it_and_all_later_ones(running, send, error):
    engine, gate = running.engine, threading.Event()
    engine.post(lambda _: gate.wait())
    cause = getattr(engine, send)(raising(error))
    pending = engine.call(lambda _: pytest.fail("it ran after the crash"))
    gate.set()
    assert running.crashed.wait(WAIT_S)
    assert cause is None or cause.exception(WAIT_S) is error
    for future in (pending, engine.call(lambda _: None)):
        with pytest.raises(EngineStoppedError, match="the engine crashed"):
            future.result(WAIT_S)


def test_stopping_runs_earlier_commands_and_fails_later_ones(running):
    engine, gate = running.engine, threading.Event()
    engine.post(lambda _: gate.wait())
    earlier = engine.call(lambda _: "ran")
    stopper = threading.Thread(target=engine.stop)
    stopper.start()
    while None not in list(engine._inbox.queue):
        gate.wait(0.001)
    behind = engine.call(lambda _: "ran")
    gate.set()
    stopper.join()
    assert earlier.result(0) == "ran"
    for future in (behind, engine.call(lambda _: "ran")):
        with pytest.raises(EngineStoppedError, match="the engine has stopped"):
            future.result(0)
    assert not running.crashed.is_set()


@pytest.mark.parametrize("is_stopping", [False, True])
def test_a_cancelled_command_is_withdrawn(running, is_stopping):
    engine, gate, ran = running.engine, threading.Event(), []
    engine.post(lambda _: gate.wait() and is_stopping and 1 / 0)
    assert engine.call(ran.append).cancel()
    behind = engine.call(lambda _: None)
    gate.set()
    assert isinstance(behind.exception(WAIT_S), EngineStoppedError) == is_stopping
    assert not ran


def test_a_command_that_stops_for_its_caller_leaves_the_engine_running(running):
    assert isinstance(running.engine.call(raising(Cancelled())).exception(WAIT_S), Cancelled)
    assert len(running.outcome().tokens) == 3


def test_a_device_that_fails_every_step_crashes_an_idle_engine(running, monkeypatch):
    monkeypatch.setattr(probe, "_INTERVAL_S", 0.01)
    running.runner.run = raising(RuntimeError("CUDA error: an illegal memory access"))
    assert running.outcome().cause is Cause.INTERNAL
    assert running.crashed.wait(WAIT_S)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_lasting_shortage_is_not_a_broken_device(running, error):
    running.runner.run = raising(error)
    assert [type(running.outcome()) for _ in range(5)] == [Failure] * 5
    del running.runner.run
    assert len(running.outcome().tokens) == 3


def test_bad_requests_are_not_a_broken_device_and_spoil_no_cached_page(running):
    prompt, run = tuple(range(1, 10)), running.runner.run
    expected = running.outcome(prompt).tokens
    running.runner.run = lambda plan: 1 / 0 if 13 in plan.spans[0].token_ids else run(plan)
    for _ in range(5):
        assert running.outcome((*prompt[:8], 13)).cause is Cause.INTERNAL
    assert running.outcome(prompt).tokens == expected
    assert running.engine.load.cached_tokens == 6 * 8
