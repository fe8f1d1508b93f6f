"""Whatever callers start and abandon, however many at once, and whenever memory runs out, every
call ends in a proper way and the worker is left as good as new."""

import asyncio
import contextlib
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.worker.errors import CallError, ErrorKind
from sglang_ref_server.worker.generation.params import Grammar
from tests.support.workers import bare_worker, outcomes, start, until

pytestmark = pytest.mark.thorough

RUNNING, QUEUED = 4, 16
FLAGS = {"max_running_requests": RUNNING, "max_queued_requests": QUEUED, "page_size": 4}
FLAGS |= {"context_length": 64, "max_total_tokens": 128, "log_level": "error"}
# Compiling this takes minutes, so no example ends unless abandoning it stops the work.
SLOW = {"patternProperties": {f"^p{i}x.*$": {"type": "integer"} for i in range(15_000)}}
REQUESTS = {
    "plain": {},
    "forked": {"n": 3, "temperature": 1},
    "long": {"max_new_tokens": None},
    "text": {"prompt": "some text"},
    "regex": {"grammar": Grammar("regex", "regex", "[a-z]{9}")},
    "slow": {"grammar": Grammar("json_schema", "json_schema", json.dumps(SLOW))},
}
ACTIONS = st.one_of(
    st.tuples(st.just("start"), st.sampled_from(list(REQUESTS))),
    st.tuples(st.just("burst"), st.sampled_from(["plain", "forked", "text", "regex"])),
    st.tuples(st.sampled_from(["cancel", "abort"]), st.integers(0, 99)),
    st.tuples(st.just("run_out_of_memory"), st.integers(1, 40)),
    st.tuples(st.just("pause"), st.sampled_from(["abort", "retract", "in_place"])),
    st.tuples(st.sampled_from(["release", "resume"]), st.none()),
    st.tuples(st.just("wait"), st.sampled_from([0, 0, 0.002, 0.02])),
)


class Callers:
    def __init__(self, worker):
        self.worker, self.calls, self._ids = worker, [], map(str, itertools.count())
        self.failing_steps, runner = 0, worker.engine.core._runner
        run = runner.run

        def run_or_fail(plan):
            if self.failing_steps and any(len(span.token_ids) > 1 for span in plan.spans):
                self.failing_steps -= 1
                raise MemoryError
            return run(plan)

        runner.run = run_or_fail

    async def start(self, kind):
        request_id = next(self._ids)
        self.calls.append((request_id, kind, start(self.worker, request_id, **REQUESTS[kind])))

    async def burst(self, kind):
        for _ in range(2 * (RUNNING + QUEUED)):
            await self.start(kind)

    async def cancel(self, place):
        if self.calls:
            self.calls[-1 - place % len(self.calls)][2].cancel()

    async def abort(self, place):
        if self.calls:
            await self.worker.abort(self.calls[-1 - place % len(self.calls)][0])

    async def run_out_of_memory(self, steps):
        self.failing_steps = steps

    async def pause(self, mode):
        await self.worker.pausing.pause(mode)

    async def release(self, _):
        await self.worker.pausing.release_memory(weights=True, kv_cache=True)

    async def resume(self, _):
        await self.worker.pausing.resume_memory(weights=True, kv_cache=True)
        await self.worker.pausing.resume()

    async def wait(self, seconds):
        await asyncio.sleep(seconds)

    async def check_endings(self):
        for _, kind, call in self.calls:
            if kind == "slow":
                call.cancel()
        for _, kind, call in self.calls:
            await asyncio.wait([call])
            with contextlib.suppress(asyncio.CancelledError):
                try:
                    assert sorted(outcomes(call.result())) == [*range(REQUESTS[kind].get("n", 1))]
                except CallError as error:
                    assert error.kind in (ErrorKind.EXHAUSTED, ErrorKind.UNAVAILABLE), error


async def play(actions, slots):
    async with bare_worker(
        **FLAGS, sim_recurrent=bool(slots), max_mamba_cache_size=slots
    ) as worker:
        expected, callers = outcomes(await start(worker, "first")), Callers(worker)
        for name, argument in actions:
            await getattr(callers, name)(argument)
        await callers.resume(None)
        await callers.check_endings()
        await until(lambda: not worker.load().preparing)
        report = await worker.settled_load()
        assert (report.open_requests, report.waiting, report.engine.used_tokens) == (0, 0, 0)
        await worker.engine.call(lambda scheduler: scheduler.check_pages())
        callers.failing_steps = 0
        assert await worker.unhealthy_reason() is None
        assert outcomes(await start(worker, "last")) == expected
        fresh = Grammar("regex", "regex", "b+")
        assert set(outcomes(await start(worker, "last", grammar=fresh))[0][1]) <= {98, 258}


@settings(max_examples=20)
@given(st.lists(ACTIONS, min_size=3, max_size=20), st.sampled_from([None, None, 2, 6]))
def test_every_call_ends_and_leaves_nothing_behind(actions, slots):
    asyncio.run(asyncio.wait_for(play(actions, slots), 60))
