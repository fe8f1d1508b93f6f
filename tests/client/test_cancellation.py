"""An asyncio caller that is cancelled or times out while the client learns about its server."""

import asyncio

import pytest
from grpc import StatusCode

from sglang_scheduler import ServerError
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Sleep
from sglang_scheduler._io.aio import AsyncConnection
from sglang_scheduler._transport import Deadline, Endpoint
from tests.support.fake_scheduler import WAIT_S


@pytest.fixture
def connection(server):
    return AsyncConnection(Endpoint(server.address, False, None, 0), ServerProfile(None, None))


def sleep_then(seconds, action):
    yield Sleep(seconds)
    return action()


@pytest.mark.parametrize("timeout_s", [None, WAIT_S])
def test_a_cancellation_that_comes_with_the_result_is_not_lost(connection, timeout_s):
    async def caller():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        routine = sleep_then(0, lambda: loop.call_soon(task.cancel))
        await connection.once(routine, Deadline(timeout_s))
        await asyncio.sleep(0)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(caller())


def test_a_caller_that_times_out_gives_up_its_turn(connection):
    async def callers():
        with pytest.raises(ServerError) as caught:
            await connection.once(sleep_then(3600, lambda: "late"), Deadline(0.05))
        assert caught.value.code is StatusCode.DEADLINE_EXCEEDED
        return await connection.once(sleep_then(0, lambda: "next"), Deadline(WAIT_S))

    assert asyncio.run(callers()) == "next"
