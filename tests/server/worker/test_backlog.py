"""What waits between the engine and a reader, and how far the engine may run ahead."""

import asyncio
import dataclasses

import pytest

from sglang_ref_server.engine.events import Token, Update
from sglang_ref_server.worker import pacing
from sglang_ref_server.worker.backlog import Backlog, Streak
from sglang_ref_server.worker.pacing import STEPS_AHEAD, Pacer
from tests.support.workers import bare_worker, generate, in_event_loop, outcomes, read, until


def backlog_of(*updates, makes_streaks):
    backlog = Backlog(lambda *_: None, Pacer(), makes_streaks=makes_streaks)
    for update in updates:
        backlog.add(update)
        backlog.take()
    return backlog


@in_event_loop
async def test_a_plain_token_has_all_else_from_its_samples_last_update():
    fields = {each.name: object() for each in dataclasses.fields(Update)}
    last = Update(**fields | {"index": 1, "finish": None, "tokens": (Token(5),)})
    backlog = backlog_of(last, makes_streaks=False)
    for token_id in (6, 7):
        backlog.add_token(1, Token(token_id))
    assert list(iter(backlog.take, None)) == [
        dataclasses.replace(last, tokens=(Token(token_id),), prompt_scores=(), vectors=())
        for token_id in (6, 7)
    ]


@in_event_loop
async def test_a_streak_is_short_and_keeps_the_order_of_samples_and_updates():
    first, second = (Update(None, index, None, (Token(0),)) for index in (0, 1))
    backlog = backlog_of(first, second, makes_streaks=True)
    for index in [0] * 33 + [1, 0]:
        backlog.add_token(index, Token(1))
    backlog.add(first)
    backlog.add_token(0, Token(1))
    assert [(type(each), each.index, len(each.tokens)) for each in iter(backlog.take, None)] == [
        *((Streak, 0, 32), (Streak, 0, 1), (Streak, 1, 1), (Streak, 0, 1)),
        *((Update, 0, 1), (Streak, 0, 1)),
    ]


@pytest.fixture
def patient(monkeypatch):
    """The engine waits for its readers however long they take, and however idle the loop is."""
    monkeypatch.setattr(pacing, "_LONGEST_WAIT_S", 1000)
    monkeypatch.setattr(pacing, "_BUSY_SHARE", -1)


@in_event_loop
async def test_the_engine_waits_for_a_reader_a_few_steps_ahead_and_an_abort_does_not(patient):
    async with bare_worker() as worker:
        replies = generate(worker, max_new_tokens=1000)
        await anext(replies)
        await until(lambda: worker.load().engine.generated_tokens > STEPS_AHEAD)
        await asyncio.sleep(0.02)
        assert worker.load().engine.generated_tokens == STEPS_AHEAD + 1
        assert await worker.abort("r")
        assert outcomes(await read(replies))[0][0] == "abort"


@pytest.mark.parametrize("is_busy", [False, True])
@in_event_loop
async def test_a_reader_who_stalls_does_not_hold_the_others(is_busy, monkeypatch):
    monkeypatch.setattr(pacing, "_LONGEST_WAIT_S", 0.02 if is_busy else 1000)
    async with bare_worker() as worker:
        stalled = generate(worker, "stalled", max_new_tokens=1000)
        await anext(stalled)
        other = asyncio.create_task(read(generate(worker, max_new_tokens=4 * STEPS_AHEAD)))
        while is_busy and not other.done():
            await asyncio.sleep(0)
        assert outcomes(await other)[0][0] == "length"
        await stalled.aclose()
