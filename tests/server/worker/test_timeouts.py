import asyncio
import time

import pytest
import uvloop

from sglang_ref_server.worker.timeouts import Timer, is_set_within, within
from tests.support.workers import in_event_loop


@in_event_loop
async def test_a_cancellation_that_comes_with_the_result_is_not_lost():
    result = asyncio.get_running_loop().create_future()
    waiter = asyncio.create_task(within(60, result))
    await asyncio.sleep(0)
    result.set_result(1)
    waiter.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiter


@in_event_loop
async def test_work_that_is_late_is_cancelled():
    result = asyncio.get_running_loop().create_future()
    with pytest.raises(asyncio.TimeoutError):
        await within(0, result)
    assert result.cancelled()
    assert not await is_set_within(-1, asyncio.Event())


def test_a_timer_is_never_early_on_a_loop_that_counts_milliseconds():
    async def wait(seconds):
        due_at, rang = time.monotonic() + seconds, asyncio.Event()
        Timer(seconds, rang.set)
        await rang.wait()
        assert time.monotonic() >= due_at

    for seconds in (0, 0.0004, 0.0014, 0.002):
        uvloop.run(wait(seconds))
