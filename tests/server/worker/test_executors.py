import asyncio
import signal
import subprocess
import sys
import threading
import time

import pytest

from sglang_ref_server.cancellation import on_cancel, stop_if_cancelled
from sglang_ref_server.worker import executors
from sglang_ref_server.worker.executors import Pool, Work
from sglang_ref_server.worker.turns import Turns
from tests.support.servers import spawn
from tests.support.workers import in_event_loop, until


async def cancelled(task):
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


@in_event_loop
async def test_running_work_stops_and_waiting_work_never_begins():
    pool, seen = Pool(1, "test"), []

    def endless():
        seen.append("began")
        while True:
            stop_if_cancelled()
            time.sleep(0.001)

    running, waiting = (asyncio.create_task(executors.run(pool, endless)) for _ in range(2))
    await until(lambda: seen)
    assert await cancelled(waiting) and await cancelled(running)
    assert await executors.run(pool, lambda: list(seen)) == ["began"]


@in_event_loop
async def test_a_wait_is_broken_and_the_value_that_nobody_takes_is_discarded():
    began, wake, discarded = threading.Event(), threading.Event(), []

    def wait():
        with on_cancel(wake.set):
            began.set()
            return wake.wait()

    task = asyncio.create_task(executors.run_apart(wait, discarded.append))
    await until(began.is_set)
    assert await cancelled(task)
    await until(lambda: discarded == [True])


@in_event_loop
async def test_a_value_that_is_ready_as_its_caller_leaves_is_discarded():
    discarded = []
    work = Work(Pool(1, "test"), lambda: 7, discarded.append)
    await work.ended
    work.cancel()
    await until(lambda: discarded == [7])


@in_event_loop
async def test_a_caller_can_wait_until_its_cancelled_work_has_ended():
    began, release = threading.Event(), threading.Event()
    work = executors.run_to_end(Pool(1, "test"), lambda: (began.set(), release.wait()))
    task = asyncio.create_task(work)
    await until(began.is_set)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    release.set()
    assert await cancelled(task)


@in_event_loop
async def test_an_error_reaches_the_caller_and_the_pool_goes_on():
    pool = Pool(1, "test")
    with pytest.raises(ZeroDivisionError):
        await executors.run(pool, lambda: 1 / 0)
    assert await executors.run(pool, lambda: 1) == 1


@in_event_loop
async def test_a_busy_key_keeps_no_other_waiting():
    turns, inside = Turns(3, each=2), []

    async def stay(key):
        async with turns.take(key):
            inside.append(key)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(stay(key)) for key in "aaaabc"]
    await asyncio.sleep(0)
    assert inside == list("aab")
    await cancelled(tasks[4])
    await until(lambda: inside == list("aabc"))


WITH_ENDLESS_WORK = """
from sglang_ref_server.cli import main
from sglang_ref_server.worker.executors import start_apart
{setup}
def endless():
    while True:
        {step}
start_apart(endless)
main()
"""


@pytest.mark.parametrize(
    ("setup", "step"),
    [
        ("import time", "time.sleep(1000)"),
        pytest.param("import torch; x = torch.ones(99, 99)", "x @ x", marks=pytest.mark.slow),
    ],
)
def test_work_that_cannot_be_stopped_does_not_spoil_the_exit(setup, step):
    command = [sys.executable, "-c", WITH_ENDLESS_WORK.format(setup=setup, step=step)]
    with spawn("--model-path", "sim", command=command, stderr=subprocess.PIPE) as server:
        server.send_signal(signal.SIGTERM)
        _, log = server.communicate()
    assert server.returncode == 0, log
