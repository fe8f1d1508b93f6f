"""A profile is bounded in memory, size and time, and its failure is nobody else's."""

import json
import math

import pytest

from sglang_ref_server import memory
from sglang_ref_server.model import profiler, traces
from sglang_ref_server.worker.control.profiling import ProfileParams
from tests.support.workers import bare_worker, failure, in_event_loop, outcomes, start, until


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a]b").mkdir()
    return tmp_path / "a]b"


def profiled(folder):
    return bare_worker("tiny", allowed_path=(str(folder),), threads=1)


async def begin(worker, folder):
    await worker.profiling.start(ProfileParams(output_dir=str(folder), with_stack=False))


def steps_in(folder):
    (path,) = folder.iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    return [each["name"] for each in events if each.get("cat") == "user_annotation"]


@pytest.mark.parametrize("part_s", [-1, math.inf])
@in_event_loop
async def test_the_parts_make_one_trace_which_a_drain_completes(folder, monkeypatch, part_s):
    monkeypatch.setattr(traces, "_PART_SECONDS", part_s)
    async with profiled(folder) as worker:
        await begin(worker, folder)
        await start(worker)
        assert any(folder.iterdir()) == (part_s < 0)
    assert steps_in(folder) == ["prefill"] + ["decode"] * 3


@in_event_loop
async def test_it_stops_by_itself_at_its_size_and_when_idle_past_its_time(folder, monkeypatch):
    monkeypatch.setattr(traces, "_PART_SECONDS", -1)
    monkeypatch.setattr(profiler, "_MOST_BYTES", 1)
    async with profiled(folder) as worker:
        await begin(worker, folder)
        await start(worker)
        assert "after 1 bytes: wrote" in (await failure(worker.profiling.stop())).message
        assert steps_in(folder) == ["prefill"]
        monkeypatch.setattr(profiler, "_MOST_SECONDS", 0.05)
        await begin(worker, folder)
        await until(lambda: not profiler._in_process.locked())
        assert "after 0.05 s" in (await failure(worker.profiling.stop())).message


def no_room(*_):
    raise MemoryError("no room")


@pytest.mark.parametrize(
    ("owner", "name"), [(memory, "available_bytes"), (traces.profile, "export_chrome_trace")]
)
@in_event_loop
async def test_a_shortage_ends_the_profile_and_no_request(folder, monkeypatch, owner, name):
    async with profiled(folder) as worker:
        expected = outcomes(await start(worker))
        monkeypatch.setattr(traces, "_PART_SECONDS", -1)
        monkeypatch.setattr(owner, name, no_room)
        await begin(worker, folder)
        assert outcomes(await start(worker)) == expected
        assert "no room" in (await failure(worker.profiling.stop())).message


@in_event_loop
async def test_the_workers_of_a_process_share_one_profiler(folder):
    async with profiled(folder) as first, profiled(folder) as second:
        await begin(first, folder)
        assert "another worker" in (await failure(begin(second, folder))).message
        await first.profiling.stop()
        await begin(second, folder)
