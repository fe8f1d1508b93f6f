"""The worker's operations on plain values, with no protocol in between."""

import asyncio
import gc
import math
import weakref

import pytest

from sglang_ref_server.worker import limits
from sglang_ref_server.worker.control.settings import Settings
from sglang_ref_server.worker.errors import ErrorKind
from sglang_ref_server.worker.generation.params import EmbedParams, Grammar, Semantics
from sglang_scheduler.script import Rule
from sglang_scheduler.text._detokenizer import Detokenizer, TextOptions
from sglang_scheduler.text._replies.parser import ChatParser
from tests.support.workers import (
    ENDLESS,
    PROMPT,
    Context,
    bare_worker,
    call_info,
    chunks,
    failure,
    generate,
    in_event_loop,
    outcomes,
    read,
    start,
    until,
)


@in_event_loop
async def test_chunks_add_up_to_the_completes_and_text_is_tokenized():
    async with bare_worker() as worker:
        replies = await start(worker, prompt="hello", n=2, temperature=1, seed=5)
        ids = worker.deployment.tokenizer.encode("hello")
        from_ids = await start(worker, prompt=ids, n=2, temperature=1, seed=5)
    assert outcomes(from_ids) == outcomes(replies)
    for index in range(2):
        streamed = [id_ for at, chunk in chunks(replies) if at == index for id_ in chunk]
        assert len(streamed) == 4 and outcomes(replies)[index] == ("length", streamed)


@in_event_loop
async def test_a_front_end_can_make_text_of_the_replies_with_the_clients_pipeline():
    async with bare_worker(enable_admin=True) as worker:
        await worker.scripting.set_rules([Rule(text="<think>hm</think>né STOP more")])
        detokenizer = Detokenizer(worker.deployment.tokenizer, TextOptions(stop=[" STOP"]))
        *streamed, last = await start(worker, stop=[" STOP"], **ENDLESS)
    text = "".join(detokenizer.push(ids) for _, ids in chunks(streamed))
    text += detokenizer.finish(last.update.finish.reason, last.update.finish.matched)
    assert set(ChatParser((), thinking=False).push(text, final=True)[:2]) == {"hm", "né"}


@in_event_loop
async def test_an_embedding_has_a_unit_vector_and_the_prompts_length():
    async with bare_worker(is_embedding=True) as worker:
        params = EmbedParams(request_id="r", prompt=PROMPT)
        found = await worker.embed(Context(), call_info("Embed", "r", PROMPT), lambda: params)
        assert (await failure(start(worker))).message.startswith("Generate: ")
    assert found.prompt_tokens == len(PROMPT)
    assert math.hypot(*found.vector) == pytest.approx(1, abs=1e-5)


@in_event_loop
async def test_an_id_is_taken_until_its_request_ends_though_replies_are_unread():
    async with bare_worker() as worker:
        await worker.pausing.pause("in_place")
        slow_reader = generate(worker)
        first = asyncio.ensure_future(anext(slow_reader))
        await until(lambda: worker.load().open_requests)
        assert (await failure(start(worker))).message == "request_id: 'r' is already running"
        await worker.pausing.resume()
        await first
        await until(lambda: not worker.load().open_requests)
        assert not await worker.abort("r")

        await worker.pausing.pause("in_place")
        second = start(worker)
        await until(lambda: worker.load().open_requests)
        assert outcomes(await read(slow_reader))[0][0] == "length"
        assert await worker.abort("r"), "the old call's end must not unlist the new one"
        assert outcomes(await second) == {0: ("abort", [])}


@pytest.mark.parametrize("request_id", ["r", ""])
@in_event_loop
async def test_calls_may_share_an_id_where_the_engine_lets_them(request_id):
    lax = {"semantics": Semantics(unique_ids=False, allows_empty_id=True)}
    async with bare_worker() as worker:
        await worker.pausing.pause("in_place")
        calls = [start(worker, request_id, max_new_tokens=count, **lax) for count in (2, 3)]
        await until(lambda: worker.load().open_requests == 2)
        await worker.pausing.resume()
        assert [len(outcomes(await call)[0][1]) for call in calls] == [2, 3]

        await worker.pausing.pause("in_place")
        calls = [start(worker, request_id, **lax) for _ in range(2)]
        await until(lambda: worker.load().open_requests == 2)
        assert await worker.abort(request_id)
        assert [outcomes(await call) for call in calls] == [{0: ("abort", [])}] * 2


@pytest.mark.parametrize("is_preparing", [False, True])
@in_event_loop
async def test_an_abort_ends_every_sample(is_preparing):
    async with bare_worker() as worker:
        await worker.pausing.pause("in_place")
        call = start(worker, n=3, grammar=Grammar("regex", "regex", "a+") if is_preparing else None)
        await asyncio.sleep(0)
        assert worker.load().preparing == is_preparing
        assert await worker.abort("r")
        assert outcomes(await call) == dict.fromkeys(range(3), ("abort", []))
        assert (await worker.settled_load()).engine.waiting == 0


@in_event_loop
async def test_a_reader_who_stalls_is_parked_and_one_who_leaves_frees_the_pages(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)
    async with bare_worker() as worker:
        replies = generate(worker, **ENDLESS)
        await anext(replies)
        await until(lambda: worker.load().engine.parked)
        await replies.aclose()
        report = await worker.settled_load()
    assert (report.open_requests, report.waiting, report.engine.used_tokens) == (0, 0, 0)


@in_event_loop
async def test_the_context_gets_each_weight_version_that_computed():
    async with bare_worker() as worker:
        context = Context()
        replies = generate(worker, context=context, **ENDLESS)
        await anext(replies)
        await worker.weights.set_version("next")
        while len(context.weight_versions) < 2:
            await anext(replies)
        await replies.aclose()
    assert context.weight_versions == ["default", "next"]


@in_event_loop
async def test_a_drain_refuses_new_requests_and_waits_for_unread_replies():
    async with bare_worker() as worker:
        replies = generate(worker)
        await anext(replies)
        await until(lambda: not worker.load().open_requests)
        drain = asyncio.create_task(worker.drain(60))
        await worker.stopping.wait()
        assert (await failure(start(worker, "late"))).kind is ErrorKind.UNAVAILABLE
        assert await worker.unhealthy_reason() == "the server is shutting down"
        await worker.settled_load()  # The engine still answers.
        assert len(outcomes(await read(replies))[0][1]) == 4
        await drain
        error = await failure(worker.pausing.resume())
    assert (error.kind, error.message) == (ErrorKind.UNAVAILABLE, "the engine has stopped")


@in_event_loop
async def test_a_crash_fails_open_calls_and_makes_the_worker_unhealthy():
    async with bare_worker() as worker:
        await worker.pausing.pause("in_place")
        call = start(worker)
        await until(lambda: worker.load().open_requests)
        worker.engine.core.post(lambda _: 1 / 0)
        assert (await failure(call)).kind is ErrorKind.UNAVAILABLE
        assert await worker.unhealthy_reason() == "the engine crashed"


@in_event_loop
async def test_reset_undoes_pauses_releases_settings_and_draws():
    async with bare_worker(random_seed=1) as worker:
        settings, expected = worker.settings.read(), outcomes(await start(worker, temperature=1))
        assert outcomes(await start(worker, temperature=1)) != expected
        await worker.settings.change(Settings(max_running_requests=1))
        await worker.pausing.pause("retract")
        await worker.pausing.release_memory(weights=True, kv_cache=True)
        assert "kv_cache and weights" in (await failure(start(worker))).message
        await worker.reset()
        assert worker.settings.read() == settings
        assert outcomes(await start(worker, temperature=1)) == expected


@in_event_loop
async def test_a_refused_setting_changes_no_other():
    async with bare_worker() as worker:
        before = worker.settings.read()
        wanted = Settings(max_running_requests=1, log_level="debug", step_delay_s=-1)
        assert (await failure(worker.settings.change(wanted))).message.startswith("step_delay_s: ")
        await worker.settled_load()
        assert worker.settings.read() == before


class WeakText(str):
    """Unlike a plain string, it can be watched through a weak reference."""


@pytest.mark.parametrize("ending", ["cancelled", "refused"])
@in_event_loop
async def test_a_request_that_ends_while_prepared_is_freed_without_the_collector(ending):
    async with bare_worker() as worker:
        gc.disable()
        try:
            is_kept = weakref.ref(text := WeakText("a" * worker.deployment.max_length))
            call = start(worker, prompt=text)
            await asyncio.sleep(0)
            if ending == "cancelled":
                call.cancel()
            await asyncio.wait([call])
            assert call.cancelled() if ending == "cancelled" else "limit" in str(call.exception())
            del call, text
            await until(lambda: is_kept() is None)
        finally:
            gc.enable()
