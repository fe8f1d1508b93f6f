import asyncio
import contextlib
import errno
import json
import random
import shutil
import threading
from pathlib import Path

import pytest

from sglang_ref_server.sim.runner import SimRunner
from sglang_ref_server.worker import limits
from sglang_ref_server.worker.disk.folder import PageFolder
from sglang_ref_server.worker.disk.settings import DiskSettings
from sglang_ref_server.worker.errors import CallError
from tests.support.workers import (
    bare_worker,
    failure,
    generate,
    in_event_loop,
    outcomes,
    read,
    until,
)

from .asking import LONG, OTHER, ask, ask_after_flush, with_disk


def files(folder):
    return sorted((folder / "hicache").glob("*.kvpage"))


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
@in_event_loop
async def test_pages_come_back_after_eviction_a_flush_and_a_restart(tmp_path, policy):
    flags = {"max_total_tokens": 128, "hicache_write_policy": policy}
    async with with_disk(tmp_path, **flags) as worker:
        answer, found = await ask(worker, n=3, temperature=1, seed=5)
        assert found == (0, 0)
        assert await ask(worker, n=3, temperature=1, seed=5) == (answer, (64, 0))
        other, _ = await ask(worker, OTHER)
        assert await ask(worker, n=3, temperature=1, seed=5) == (answer, (0, 64))
        assert await ask_after_flush(worker, OTHER) == (other, (0, 112))
        last, _ = await ask(worker, LONG[::-1])
    async with with_disk(tmp_path, **flags) as worker:
        assert await ask(worker, LONG[::-1]) == (last, (0, 64))
        assert (await worker.settled_load()).engine.computed_tokens == 6 + 3


@in_event_loop
async def test_the_policy_says_when_a_page_is_written(tmp_path):
    async with with_disk(tmp_path, hicache_write_policy="write_back") as worker:
        await ask(worker)
        await ask(worker)
        assert files(tmp_path) == []
        await worker.disk.attach(DiskSettings(extra_config=None, writes_through=True), "config")
        await until(lambda: len(files(tmp_path)) == 4)


@in_event_loop
async def test_the_disk_continues_what_the_pool_has(tmp_path):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        assert (await ask_after_flush(worker, LONG[:33]))[1] == (0, 32)
        assert await ask(worker) == (answer, (32, 32))


@in_event_loop
async def test_a_page_is_found_only_after_its_own_prefix_and_with_its_own_salt(tmp_path):
    async with with_disk(tmp_path) as worker:
        await ask(worker, cache_salt="mine")
        assert (await ask_after_flush(worker))[1] == (0, 0)
        assert (await ask_after_flush(worker, cache_salt="yours"))[1] == (0, 0)
        assert (await ask_after_flush(worker, (1, *LONG[1:]), cache_salt="mine"))[1] == (0, 0)
        assert (await ask_after_flush(worker, cache_salt="mine"))[1] == (0, 64)


@in_event_loop
async def test_positions_whose_logits_or_states_are_wanted_are_computed(tmp_path):
    async with with_disk(tmp_path) as worker:
        await ask(worker)
        assert (await ask_after_flush(worker, logprob_start=40))[1] == (0, 32)
        assert (await ask_after_flush(worker, hidden_states=True))[1] == (0, 0)


@in_event_loop
async def test_workers_share_a_folder_unless_their_pages_differ(tmp_path):
    async with (
        with_disk(tmp_path) as first,
        with_disk(tmp_path, max_total_tokens=1 << 16) as second,
    ):
        answer, _ = await ask(first)
        await first.disk.save()
        assert await ask(second) == (answer, (0, 64))
    async with with_disk(tmp_path, page_size=8) as third:
        assert await ask(third) == (answer, (0, 0))


@in_event_loop
async def test_a_reset_and_a_release_of_memory_keep_the_files(tmp_path):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.disk.detach()
        await worker.reset()
        assert await ask(worker) == (answer, (0, 64))
        await worker.pausing.release_memory(weights=True, kv_cache=True)
        await worker.pausing.resume_memory(weights=True, kv_cache=True)
        assert await ask(worker) == (answer, (0, 64))


@in_event_loop
async def test_a_damaged_page_is_computed_and_then_written_again(tmp_path):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.disk.save()
        found = set()
        for file in files(tmp_path):
            await worker.flush_cache(0)
            file.write_bytes(file.read_bytes()[:-1])
            again, (_, stored) = await ask(worker)
            assert again == answer
            found.add(stored)
        assert found == {0, 16, 32, 48}
        assert await ask_after_flush(worker) == (answer, (0, 64))


@in_event_loop
async def test_one_request_replaces_all_of_its_damaged_pages(tmp_path):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.flush_cache(0)
        for file in files(tmp_path):
            file.write_bytes(b"")  # A power cut leaves such files.
        assert await ask(worker) == (answer, (0, 0))
        assert await ask_after_flush(worker) == (answer, (0, 64))


@in_event_loop
async def test_pages_from_disk_outlast_a_step_that_another_request_spoils(tmp_path, monkeypatch):
    def run(runner, plan, real=SimRunner.run):
        if any(OTHER[0] in span.token_ids for span in plan.spans):
            raise MemoryError
        return real(runner, plan)

    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await ask_after_flush(worker, LONG[::-1])  # This overwrites the pool's first pages.
        await worker.flush_cache(0)
        monkeypatch.setattr(SimRunner, "run", run)
        await worker.pausing.pause("in_place")
        good = asyncio.create_task(ask(worker))
        bad = asyncio.create_task(failure(ask(worker, OTHER, "bad")))
        await until(lambda: worker.engine.load.waiting == 2)
        await worker.pausing.resume()
        assert "out of memory" in (await bad).message
        assert await good == (answer, (0, 64))


@in_event_loop
async def test_pages_are_named_by_the_code_that_runs_after_an_upgrade(tmp_path, monkeypatch):
    def upgraded(path, real=Path.read_bytes):
        return b"newer code" if path.suffix == ".py" else real(path)

    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.disk.detach()
        monkeypatch.setattr(Path, "read_bytes", upgraded)
        await worker.disk.follow_flags()
        assert await ask_after_flush(worker) == (answer, (0, 64))
    async with with_disk(tmp_path) as restarted:
        assert await ask(restarted) == (answer, (0, 0))


@in_event_loop
async def test_a_decode_worker_refuses_the_tier_since_a_peer_computes_its_pages(tmp_path):
    with pytest.raises(CallError, match="--disaggregation-mode decode"):
        async with with_disk(tmp_path, disaggregation_mode="decode"):
            pass


@in_event_loop
async def test_a_page_that_the_disk_has_lost_is_written_when_it_is_used_again(tmp_path):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.disk.save()
        shutil.rmtree(tmp_path / "hicache")
        assert await ask(worker) == (answer, (64, 0))
        assert await ask_after_flush(worker) == (answer, (0, 64))


@in_event_loop
async def test_a_full_disk_fails_no_request_and_is_logged_once(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(PageFolder, "write", full)
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        assert await ask_after_flush(worker) == (answer, (0, 0))
    assert caplog.text.count("No space left") == 1


@contextlib.contextmanager
def hanging(monkeypatch, method):
    """Makes a method of the folder wait until the block ends, and yields a list of its calls."""
    calls, ended, real = [], threading.Event(), getattr(PageFolder, method)

    def wait(*arguments):
        calls.append(arguments)
        ended.wait()
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PageFolder, method, wait)
        try:
            yield calls
        finally:
            ended.set()


@in_event_loop
async def test_a_disk_that_hangs_holds_up_one_request_for_the_limit(tmp_path, monkeypatch):
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        await worker.flush_cache(0)
        with hanging(monkeypatch, "touch") as calls, monkeypatch.context() as patch:
            patch.setattr(limits, "DISK_READ_SECONDS", 0.05)
            assert await ask(worker) == (answer, (0, 0))
            await ask(worker, OTHER)
            assert len(calls) <= 1
        while (await ask_after_flush(worker))[1] != (0, 64):
            pass


@in_event_loop
async def test_pending_pages_and_the_last_save_are_bounded(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(limits, "DISK_PENDING_BYTES", 3 * 128)
    monkeypatch.setattr(limits, "DISK_SAVE_SECONDS", 0.05)
    with hanging(monkeypatch, "write") as calls:
        async with with_disk(tmp_path) as worker:
            answer, _ = await ask(worker)
            await until(lambda: calls)
            assert await ask_after_flush(worker) == (answer, (0, 48))
    assert "were not saved" in caplog.text


@in_event_loop
async def test_a_request_reads_no_more_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DISK_LOADED_BYTES", 3 * 128)
    async with with_disk(tmp_path) as worker:
        answer, _ = await ask(worker)
        for _ in range(2):  # The first gives its share of the limit back.
            assert await ask_after_flush(worker) == (answer, (0, 48))


@in_event_loop
async def test_the_length_of_the_config(tmp_path):
    def padded(length):
        return DiskSettings(extra_config="{}".ljust(length), writes_through=True)

    async with with_disk(tmp_path, hicache_storage_backend=None) as worker:
        with pytest.raises(CallError, match="config: "):
            await worker.disk.attach(padded(limits.DISK_CONFIG_CHARS + 1), "config")
        await worker.disk.attach(padded(limits.DISK_CONFIG_CHARS), "config")
        assert worker.disk.is_attached


@in_event_loop
async def test_a_crowd_on_a_small_pool_and_a_small_disk_gets_its_solo_answers(tmp_path):
    rng = random.Random(0)
    stems = [rng.choices(range(40, 200), k=60) for _ in range(5)]
    asked = [
        (tuple(rng.choice(stems)[: rng.randint(9, 60)]), rng.choice([1, 3])) for _ in range(40)
    ]

    async def answer(worker, number):
        prompt, n = asked[number]
        given = {"n": n, "temperature": 1, "seed": number, "max_new_tokens": 12}
        return outcomes(await read(generate(worker, str(number), prompt, **given)))

    async with bare_worker(disable_radix_cache=True) as plain:
        expected = await asyncio.gather(*(answer(plain, number) for number in range(40)))
    config = json.dumps({"max_size": "400Ki"})
    flags = {"max_total_tokens": 96, "page_size": 4, "hicache_storage_backend_extra_config": config}
    async with with_disk(tmp_path, **flags) as worker:
        for first in range(0, 40, 10):
            answers = await asyncio.gather(*(answer(worker, first + each) for each in range(10)))
            assert answers == expected[first : first + 10]
        assert (await worker.settled_load()).engine.preemptions
        await worker.engine.call(lambda scheduler: scheduler.check_pages())
    assert 0 < len(files(tmp_path)) <= 100
