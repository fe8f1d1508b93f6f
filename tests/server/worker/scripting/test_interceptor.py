"""Scripted calls and the journal, on a worker with no protocol."""

import asyncio

import pytest

from sglang_ref_server.worker.errors import ErrorKind, ScriptedError, ScriptedStatus, invalid
from sglang_ref_server.worker.generation.framing import StreamFormat
from sglang_scheduler.script import Rule
from tests.support.workers import (
    PROMPT,
    Context,
    call_info,
    chunks,
    failure,
    generate,
    in_event_loop,
    journal,
    outcomes,
    read,
    scripted,
    start,
    until,
)

TOKENS = [10, 11, 12, 13]


@in_event_loop
async def test_a_rule_sets_each_samples_tokens_chunks_and_turns():
    rule = Rule(tokens=[TOKENS, [20, 21, 22]], chunks=[3], interleave=[1, 0])
    async with scripted(rule) as worker:
        replies = await start(worker, n=2, max_new_tokens=9)
        (entry,) = await journal(worker)
    assert chunks(replies) == [(1, [20, 21, 22]), (0, [10, 11, 12]), (0, [13])]
    assert (entry.outcome, entry.output_tokens, entry.rule) == ("finished", 7, 0)
    assert (entry.headers, tuple(entry.read(entry.data)[0].ids)) == ({"trace": "t"}, PROMPT)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        ({"status": "DATA_LOSS", "fail_after_tokens": 2}, ScriptedStatus),
        ({"error": 503, "fail_after_tokens": 2}, ScriptedError),
        ({"drop_after_tokens": 2}, Exception),
        ({"cut_after_tokens": 2}, None),
    ],
)
@in_event_loop
async def test_a_fault_comes_after_exactly_its_tokens(fault, raised):
    async with scripted(Rule(tokens=TOKENS, chunks=[4], **fault)) as worker:
        replies = generate(worker, context=(context := Context()))
        assert chunks([await anext(replies)]) == [(0, [10, 11])]
        if raised:
            assert isinstance(await failure(anext(replies)), raised)
        assert await read(replies) == []
        assert [entry.outcome for entry in await journal(worker)] == ["fault"]
    assert context.was_dropped == ("drop_after_tokens" in fault)


@pytest.mark.parametrize(
    ("ending", "outcome", "expected"),
    [("release", "finished", ("length", TOKENS)), ("abort", "aborted", ("abort", TOKENS[:2]))],
)
@in_event_loop
async def test_a_stalled_call_stays_open_after_the_engine_is_done(ending, outcome, expected):
    async with scripted(Rule(tokens=TOKENS, stall_after_tokens=2, times=1)) as worker:
        call = start(worker)
        await journal(worker, stalled=1)
        await until(lambda: not worker.load().open_requests)
        assert worker.load().running == 1
        assert "already running" in (await failure(start(worker))).message
        assert worker.scripting.release_stalls() if ending == "release" else await worker.abort("r")
        assert outcomes(await call) == {0: expected}
        assert [entry.outcome for entry in await journal(worker)] == [outcome, "error"]
        assert worker.load().running == 0


@pytest.mark.parametrize(("is_late", "outcome"), [(False, "cancelled"), (True, "deadline")])
@in_event_loop
async def test_the_journal_tells_a_cancel_from_a_deadline(is_late, outcome):
    async with scripted(Rule(stall_after_tokens=0)) as worker:
        call = start(worker, context=Context(is_late))
        await journal(worker, stalled=1)
        call.cancel()
        (entry,) = await journal(worker, ended=1)
        assert (entry.outcome, entry.is_stalled) == (outcome, False)
        assert not await worker.abort("r")


@in_event_loop
async def test_a_front_ends_own_refusal_is_journaled():
    def translate():
        raise invalid("their_field", "is wrong")

    async with scripted() as worker:
        info = call_info("Generate", "r", "some text")
        await failure(read(worker.generate(Context(), info, translate, StreamFormat())))
        (entry,) = await journal(worker)
    assert (entry.outcome, entry.message) == ("error", "their_field: is wrong")


@in_event_loop
async def test_a_drain_aborts_stalls_rather_than_wait_for_them():
    async with scripted(Rule(stall_after_tokens=1)) as worker:
        call = start(worker)
        await journal(worker, stalled=1)
        await asyncio.gather(worker.drain(3600), call)
    assert outcomes(call.result())[0][0] == "abort"


@in_event_loop
async def test_watchers_hear_when_a_rule_changes_the_health():
    heard = []

    async def watcher(is_healthy):
        heard.append(is_healthy)

    async with scripted(Rule(request_id="bad", unhealthy=True)) as worker:
        await worker.scripting.watch_health(watcher)
        for request_id in ("good", "bad", "bad"):
            await start(worker, request_id)
        assert "script" in await worker.unhealthy_reason()
        await worker.reset()
        assert await worker.unhealthy_reason() is None
    assert heard == [True, False, True]


@in_event_loop
async def test_a_refused_script_names_its_rule_and_leaves_the_old_one():
    async with scripted(Rule(tokens=TOKENS), has_in_band_errors=False) as worker:
        error = await failure(worker.scripting.set_rules([Rule(text="a"), Rule(error=500)]))
        assert outcomes(await start(worker))[0][1] == TOKENS
    assert error.kind is ErrorKind.INVALID
    assert error.message.startswith("rules[1]: error cannot be sent")
