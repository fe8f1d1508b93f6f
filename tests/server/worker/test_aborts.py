"""How calls end, or fail to, with the semantics that --exact-quirks gives SGLang's stand-ins."""

import asyncio
import contextlib
import itertools

import pytest

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.engine.load import SampledLoad
from sglang_ref_server.rpc.smg.sglang.dialects import dialect_of
from sglang_ref_server.worker import limits
from sglang_ref_server.worker.errors import CallError, ErrorKind
from tests.support.workers import (
    ENDLESS,
    bare_worker,
    failure,
    generate,
    in_event_loop,
    outcomes,
    start,
    until,
)

SMG, OLD, RC2 = (
    dialect_of(ServerConfig(model_path="sim", protocol=name, exact_quirks=True)).semantics
    for name in ("sglang-smg", "sglang-0.5.6", "sglang-0.5.3rc2")
)


async def held(worker, *requests):
    """Starts a call for each id and its options, on an engine that is left paused."""
    await worker.pausing.pause("in_place")
    calls = [start(worker, request_id, semantics=SMG, **given) for request_id, given in requests]
    await until(lambda: worker.load().open_requests == len(calls))
    return calls


def reasons(replies):
    return [reason for reason, _ in outcomes(replies).values()]


@pytest.mark.parametrize(
    ("ending", "kind"), [("reset", ErrorKind.ABORTED), ("drain", ErrorKind.UNAVAILABLE)]
)
@in_event_loop
async def test_an_abort_takes_a_prefix_and_leaves_a_lone_sample_hanging(ending, kind):
    async with bare_worker() as worker:
        requests = ("a", {}), ("a", {"n": 2}), ("ab", {}), ("b", {})
        lone, pair, longer, other = await held(worker, *requests)
        await worker.abort("a", SMG)
        await worker.pausing.resume()
        assert (reasons(await pair), reasons(await longer)) == (["abort"] * 2, ["abort"])
        assert reasons(await other) == ["length"]
        assert not lone.done() and not worker.load().open_requests
        await (worker.reset() if ending == "reset" else worker.drain(3600))
        assert (await failure(lone)).kind is kind


@in_event_loop
async def test_a_reused_id_leaves_the_older_call_hanging():
    async with bare_worker() as worker:
        older, newer = await held(worker, ("a", ENDLESS), ("a", {}))
        await worker.pausing.resume()
        assert reasons(await newer) == ["length"]
        await until(lambda: not worker.load().open_requests)
        assert not older.done()
        older.cancel()


@in_event_loop
async def test_a_cancel_aborts_by_prefix_too():
    async with bare_worker() as worker:
        leaving, longer = await held(worker, ("a", {}), ("ab", {}))
        leaving.cancel()
        assert reasons(await longer) == ["abort"]


@in_event_loop
async def test_on_rc2_no_abort_reaches_the_sample_of_a_stream_that_was_left(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)
    async with bare_worker() as worker:
        replies = generate(worker, semantics=RC2, **ENDLESS)
        await anext(replies)
        await until(lambda: worker.load().engine.parked)
        await worker.pausing.pause("in_place")
        await replies.aclose()
        assert not await worker.abort("r", RC2)
        load = await worker.settled_load()
        assert load.running + load.waiting == 1


@pytest.mark.parametrize(
    ("semantics", "n", "running"), [(OLD, 3, 3), (OLD, 1, 0), (SMG, 3, 0)], ids=["old", "1", "smg"]
)
@in_event_loop
async def test_old_samples_outlive_their_stream_until_an_abort(monkeypatch, semantics, n, running):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)
    async with bare_worker() as worker:
        replies = generate(worker, n=n, semantics=semantics, **ENDLESS)
        await anext(replies)
        await until(lambda: worker.load().engine.parked)
        await worker.pausing.pause("in_place")
        await replies.aclose()
        load = await worker.settled_load()
        assert (load.running + load.waiting, load.engine.parked) == (running, 0)
        assert not load.open_requests
        await worker.abort("r-3", semantics)  # No sample has that id.
        load = await worker.settled_load()
        assert load.running + load.waiting == running
        for index in range(n):
            await worker.abort(f"r-{index}", semantics)
        load = await worker.settled_load()
        assert not load.running + load.waiting


@pytest.mark.parametrize("model", ["sim", "tiny"])
@in_event_loop
async def test_a_greedy_batch_gives_logprobs_before_temperature(model):
    def logprob(replies):
        return replies[-1].output[0].logprob

    cold = {"temperature": 0.5, "top_k": 1, "logprobs": True}
    async with bare_worker(model) as worker:
        before = logprob(await start(worker, logprobs=True))
        after = logprob(await start(worker, **cold))
        alone = logprob(await start(worker, semantics=SMG, **cold))
        calls = await held(worker, ("a", cold), ("b", {"temperature": 1, "prompt": (7,)}))
        await worker.pausing.resume()
        beside, _ = await asyncio.gather(*calls)
    assert alone == before != after == logprob(beside)


@pytest.mark.parametrize("model", ["sim", "tiny"])
@in_event_loop
async def test_unchecked_extremes_harm_no_other_request(model):
    names = ("temperature", "frequency_penalty", "presence_penalty", "repetition_penalty")
    async with bare_worker(model) as worker:
        expected = outcomes(await start(worker))
        for name, value in itertools.product(names, (-3e38, -1e-30, 3e38)):
            given = {"temperature": 1, "min_new_tokens": 2, "logprobs": True, name: value}
            extreme, plain = await held(worker, ("a", given), ("b", {}))
            await worker.pausing.resume()
            assert outcomes(await plain) == expected
            with contextlib.suppress(CallError):
                await extreme


@in_event_loop
async def test_a_sampled_load_lags_behind_the_work():
    async with bare_worker() as worker:
        report, seen = worker.sample_load(15), []
        sampled = worker.engine.core.sampled_load

        def observe(load):
            SampledLoad.observe(sampled, load)
            seen.append((load.steps, report().running))

        sampled.observe = observe
        await start(worker, max_new_tokens=20)
    assert [dict(seen)[step] for step in range(1, 21)] == [0] * 15 + [1] * 4 + [0]
