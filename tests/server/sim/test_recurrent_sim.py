"""A worker whose model has recurrent state answers as one with KV does, or refuses by name."""

import asyncio
import dataclasses

import pytest

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.worker.disk.settings import DiskSettings
from sglang_ref_server.worker.errors import CallError
from sglang_ref_server.worker.generation.params import TurnParams
from sglang_scheduler import SchedulerClient
from tests.support.servers import serve
from tests.support.workers import bare_worker, generate, in_event_loop, outcomes, read, start

PROMPT = tuple(range(20, 220))
SAMPLED = {"prompt": PROMPT, "n": 5, "temperature": 1, "seed": 3, "max_new_tokens": 40}


async def with_kv(**given):
    async with bare_worker() as worker:
        return outcomes(await start(worker, **given))


@pytest.mark.parametrize("slots", [1, 3, None])
@in_event_loop
async def test_it_gives_the_outputs_of_plain_sim(slots):
    expected = await with_kv(**SAMPLED)
    flags = {"max_mamba_cache_size": slots, "chunked_prefill_size": 50, "max_total_tokens": 320}
    async with bare_worker(sim_recurrent=True, **flags) as worker:
        answers = await asyncio.gather(*(start(worker, name, **SAMPLED) for name in "ab"))
        assert list(map(outcomes, answers)) == [expected] * 2


@in_event_loop
async def test_a_wrong_slot_changes_the_output():
    async with bare_worker(sim_recurrent=True) as worker:
        runner = worker.engine.core._runner
        run = runner.run

        def run_with_stale_copies(plan):
            runner._slots |= {target: 0 for _, target in plan.state_copies}
            return run(dataclasses.replace(plan, state_copies=[]))

        runner.run = run_with_stale_copies
        assert outcomes(await start(worker, **SAMPLED)) != await with_kv(**SAMPLED)


@pytest.mark.parametrize("pause", ["in_place", "retract", "release"])
@in_event_loop
async def test_samples_go_on_after_a_pause(pause):
    async with bare_worker(sim_recurrent=True, sim_decode_ms=1) as worker:
        replies, pausing = generate(worker, **SAMPLED), worker.pausing
        first = await anext(replies)
        await pausing.pause("in_place" if pause == "release" else pause)
        if pause == "release":
            await pausing.release_memory(weights=False, kv_cache=True)
            worker.engine.core._runner._slots.clear()
            await pausing.resume_memory(weights=False, kv_cache=True)
        await pausing.resume()
        assert outcomes([first, *await read(replies)]) == await with_kv(**SAMPLED)


@in_event_loop
async def test_a_sessions_next_turn_resumes_within_the_last_output():
    async with bare_worker(sim_recurrent=True) as worker:
        worker.sessions.open("s")
        await start(worker, "a", PROMPT, max_new_tokens=50, turn=TurnParams(session_id="s"))
        replies = await start(worker, "b", (7, 8), turn=TurnParams(session_id="s", parent_id="a"))
    assert replies[-1].update.cached_tokens == 240
    assert outcomes(replies) == await with_kv(prompt=replies[-1].update.request.prompt)


def test_a_client_sees_cached_tokens_for_a_shared_prefix():
    with serve("sim", sim_recurrent=True) as server, SchedulerClient(server.address) as client:
        results = [client.generate([*PROMPT, *[tail] * 30], max_new_tokens=2) for tail in (1, 2, 3)]
    assert [result.usage.cached_tokens for result in results] == [0, 128, 192]


@pytest.mark.parametrize(("slots", "running"), [(1, 1), (16, 12), (1000, 256)])
@in_event_loop
async def test_the_slots_bound_the_running_samples_that_gateways_are_told_of(slots, running):
    async with bare_worker(sim_recurrent=True, max_mamba_cache_size=slots) as worker:
        assert worker.load().engine.limits.max_running == running


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("speculative_algorithm", "NGRAM"),
        ("disaggregation_mode", "prefill"),
        ("disaggregation_mode", "decode"),
        ("hicache_storage_backend", "file"),
    ],
)
def test_what_needs_kv_alone_is_refused_at_the_start(name, value):
    config = ServerConfig(model_path="sim", sim_recurrent=True, **{name: value})
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} .* recurrent state"):
        Assembler(config).build(config)


@in_event_loop
async def test_the_disk_cannot_be_attached_later(tmp_path):
    async with bare_worker(sim_recurrent=True, allowed_path=(str(tmp_path),)) as worker:
        with pytest.raises(CallError, match=r"the cache on disk .* recurrent state"):
            await worker.disk.attach(DiskSettings(extra_config=None, writes_through=True), "config")
    assert not list(tmp_path.iterdir())
