"""A stalled call keeps its running places, and nothing else does."""

import asyncio

import pytest

from sglang_ref_server.worker import limits
from sglang_ref_server.worker.errors import ErrorKind
from sglang_scheduler.script import Rule
from tests.support.workers import (
    failure,
    in_event_loop,
    journal,
    outcomes,
    scripted,
    start,
    until,
)

ROOM_FOR_TWO = {"max_running_requests": 2, "max_queued_requests": 0}


async def settled(worker):
    report = await worker.settled_load()
    return report.running, report.waiting


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("after", [0, 1, 99])
@in_event_loop
async def test_with_room_for_two_and_no_queue_four_of_six_are_refused(after, stream):
    async with scripted(Rule(stall_after_tokens=after), **ROOM_FOR_TWO) as worker:
        calls = []
        for number in range(1, 7):
            calls.append(start(worker, str(number), stream=stream))
            await journal(worker, stalled=min(number, 2), ended=max(number - 2, 0))
            await until(lambda: not worker.engine.open_requests)
        assert [(await failure(call)).kind for call in calls[2:]] == [ErrorKind.EXHAUSTED] * 4
        assert await settled(worker) == (2, 0)
        assert worker.load().active_requests == 2
        assert worker.scripting.release_stalls() == 2
        assert [outcomes(await call)[0][0] for call in calls[:2]] == ["length"] * 2
        assert worker.load().running == 0


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("ending", ["release", "abort", "cancel", "fault", "cut", "new script"])
@in_event_loop
async def test_a_queued_call_starts_when_the_stall_ends(ending, after):
    fault = {
        "fault": {"status": "INTERNAL", "fail_after_tokens": after},
        "cut": {"cut_after_tokens": after},
    }.get(ending, {})
    rule = Rule(request_id="stalls", stall_after_tokens=after, **fault)
    async with scripted(rule, max_running_requests=2) as worker:
        stalled = start(worker, "stalls", n=2)
        await journal(worker, stalled=1)
        await until(lambda: not worker.engine.open_requests)
        queued = start(worker, priority=9)
        await until(lambda: worker.load().waiting)
        assert await settled(worker) == (2, 1)
        if ending == "abort":
            await worker.abort("stalls")
        elif ending == "cancel":
            stalled.cancel()
        else:
            if ending == "new script":
                await worker.scripting.set_rules([])
                assert await settled(worker) == (2, 1)
            worker.scripting.release_stalls()
        assert outcomes(await queued)[0][0] == "length"
        await asyncio.gather(stalled, return_exceptions=True)
        assert await settled(worker) == (0, 0)


@in_event_loop
async def test_a_stalled_call_that_is_parked_still_runs_and_counts_once(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)
    async with scripted(Rule(stall_after_tokens=1), **ROOM_FOR_TWO) as worker:
        calls = []
        for name in "ab":
            calls.append(start(worker, name, max_new_tokens=None))
            await until(lambda: worker.load().engine.claimed == len(calls))
        assert (await settled(worker), worker.engine.open_requests) == ((2, 0), 2)
        assert (await failure(start(worker))).kind is ErrorKind.EXHAUSTED
        await worker.reset()
        assert outcomes(await start(worker))[0][0] == "length"
        await asyncio.gather(*calls)
        assert await settled(worker) == (0, 0)


@in_event_loop
async def test_calls_stalled_at_the_start_fill_the_queue_and_are_not_refused_later():
    flags = {"max_running_requests": 1, "max_queued_requests": 2}
    async with scripted(Rule(stall_after_tokens=0), **flags) as worker:
        calls = [start(worker, name) for name in "abcd"]
        await journal(worker, stalled=3, ended=1)
        assert await settled(worker) == (1, 2)
        assert (await failure(calls.pop())).kind is ErrorKind.EXHAUSTED
        worker.scripting.release_stalls()
        assert [outcomes(await call)[0][0] for call in calls] == ["length"] * 3


@in_event_loop
async def test_a_call_with_more_samples_than_places_reaches_its_stall():
    async with scripted(Rule(stall_after_tokens=99), **ROOM_FOR_TWO) as worker:
        call = start(worker, n=5)
        await journal(worker, stalled=1)
        assert await settled(worker) == (2, 0)
        worker.scripting.release_stalls()
        assert len(outcomes(await call)) == 5


@pytest.mark.parametrize("after", [0, 1])
@in_event_loop
async def test_a_drain_serves_the_call_that_waits_behind_a_stall(after):
    rule = Rule(request_id="stalls", stall_after_tokens=after)
    async with scripted(rule, max_running_requests=1) as worker:
        stalled = start(worker, "stalls")
        await journal(worker, stalled=1)
        await until(lambda: not worker.engine.open_requests)
        queued = start(worker)
        await until(lambda: worker.load().waiting)
        await worker.drain(60)
        assert [outcomes(await call)[0][0] for call in (stalled, queued)] == ["abort", "length"]
