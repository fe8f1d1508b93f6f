"""An update ends with its caller, keeps one copy in memory, and keeps no other caller out."""

import asyncio
import threading

import pytest
import torch

from sglang_ref_server.cancellation import stop_if_cancelled
from sglang_ref_server.model.updates.hot_swap import HotSwapper, Staged
from sglang_ref_server.worker import limits
from sglang_ref_server.worker.errors import ErrorKind
from tests.support.training import as_bytes
from tests.support.workers import bare_worker, failure, in_event_loop, until

NORM = "model.norm.weight"


def norm_of(worker):
    return as_bytes({NORM: torch.zeros(worker.deployment.capabilities.weights.shapes[NORM])})


def update(worker, version="", *, hangs=False):
    """Starts an upload. One that hangs sends all but its last piece."""

    async def pieces():
        yield norm_of(worker)
        if hangs:
            await asyncio.Event().wait()
        yield version

    return asyncio.create_task(worker.weights.from_upload(pieces()))


def is_taken(worker):
    return worker.weights._staging.lock.locked()


async def state(worker):
    return (await worker.settled_load()).engine.weight_version, await worker.weights.checksum()


@in_event_loop
async def test_an_update_that_waits_for_the_engine_is_withdrawn_with_its_tensors(monkeypatch):
    staged, stage, gate = [], HotSwapper.stage, threading.Event()
    monkeypatch.setattr(HotSwapper, "stage", lambda *x: staged.append(stage(*x)) or staged[0])
    async with bare_worker("tiny") as worker:
        before = await state(worker)
        worker.engine.core.post(lambda _: gate.wait())
        late = update(worker)
        await until(lambda: staged and not worker.engine.core._inbox.empty())
        late.cancel()
        await until(lambda: not is_taken(worker))
        gate.set()
        assert (await state(worker), staged) == (before, [{}])


@pytest.mark.parametrize(("owner", "method"), [(HotSwapper, "stage"), (Staged, "read")])
@in_event_loop
async def test_a_cancelled_update_stops_and_keeps_its_turn_until_then(monkeypatch, owner, method):
    real, began, gate = getattr(owner, method), threading.Event(), threading.Event()

    def slow(*given):
        began.set()
        gate.wait()
        return real(*given)

    async with bare_worker("tiny") as worker:
        monkeypatch.setattr(owner, method, slow)
        first = update(worker)
        await until(began.is_set)
        first.cancel()
        second = update(worker)
        await until(lambda: first.done() and worker.weights._staging.waiting)
        gate.set()
        assert await second == "1"


@in_event_loop
async def test_slow_admin_calls_are_unavailable_as_soon_as_the_worker_stops(monkeypatch):
    began = threading.Event()

    monkeypatch.setattr(HotSwapper, "checksum", lambda _: spin(began))
    async with bare_worker("tiny") as worker:
        calls = [update(worker, hangs=True), asyncio.create_task(worker.weights.checksum())]
        await until(began.is_set)
        worker.stopping.set()
        calls += [update(worker), worker.pausing.release_memory(weights=True, kv_cache=False)]
        assert {(await failure(call)).kind for call in calls} == {ErrorKind.UNAVAILABLE}
        assert (await worker.settled_load()).engine.weight_version == "default"


def spin(began):
    began.set()
    while not threading.Event().wait(0.001):
        stop_if_cancelled()


@in_event_loop
async def test_an_upload_that_trickles_keeps_no_other_out(monkeypatch):
    async with bare_worker("tiny") as worker:
        small = update(worker, hangs=True)
        assert await update(worker) == "1" and not small.done()
        small.cancel()

        monkeypatch.setattr(limits, "UPLOAD_BYTES_OUT_OF_TURN", 1)
        monkeypatch.setattr(limits, "PACE_SECONDS", 0.01)
        large = update(worker, hangs=True)
        await until(lambda: is_taken(worker))
        assert not (await asyncio.wait([large], timeout=0.05))[0], "nobody waits yet"
        assert await update(worker) == "2"
        assert (await failure(large)).kind is ErrorKind.ABORTED


@in_event_loop
async def test_an_upload_that_is_never_silent_still_ends(monkeypatch):
    async def endless():
        while True:
            yield b""

    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.01)
    async with bare_worker("tiny") as worker:
        error = await failure(worker.weights.from_upload(endless()))
    assert error.kind is ErrorKind.TIMED_OUT and "took over 0.01 s" in error.message


@in_event_loop
async def test_a_download_that_stalls_gives_way_and_its_connection_is_closed(monkeypatch):
    monkeypatch.setattr(limits, "PACE_SECONDS", 0.01)
    connections = asyncio.Queue()
    async with (
        await asyncio.start_server(lambda *ends: connections.put_nowait(ends), "127.0.0.1") as host,
        bare_worker("tiny", allow_remote_weights=True) as worker,
    ):
        url = f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}/"
        stalled = asyncio.create_task(worker.weights.from_urls([url], ""))
        reader, writer = await connections.get()
        assert await update(worker) == "1"
        assert (await failure(stalled)).kind is ErrorKind.ABORTED
        await reader.read()
        writer.close()
