"""A call that ends early frees the server, and harms no other call."""

import asyncio
import contextlib

import pytest

from sglang_ref_server.testing import Rule, Server
from sglang_scheduler import AsyncSchedulerClient, ServerError
from tests.support.servers import eventually, serve
from tests.support.upstream import common, completes, connect, pb, request

LONG = {"n": 3, "max_new_tokens": 10_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def slow_server():
    with Server(sim_decode_ms=20) as server:  # A LONG answer would take minutes.
        yield server


@pytest.fixture
def server(slow_server):
    slow_server.reset()
    return slow_server


def by_break(server):
    for _ in server.client().stream([1, 2], **LONG):
        break


def by_cancelling_the_task(server):
    async def main():
        async def read():
            async for _ in client.stream([1, 2], **LONG):
                started.set()

        async with AsyncSchedulerClient(server.address) as client:
            started, task = asyncio.Event(), asyncio.create_task(read())
            await started.wait()
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            server.journal.wait_for(1)  # While the connection is still open.

    asyncio.run(main())


def by_deadline(server):
    client = server.client()
    client.protocol()
    with pytest.raises(ServerError, match="DEADLINE_EXCEEDED"):
        client.stream([1, 2], timeout_s=0.5, **LONG).result()


@pytest.mark.parametrize("leave", [by_break, by_cancelling_the_task, by_deadline])
def test_every_way_to_leave_ends_the_work(server, leave):
    leave(server)
    (call,) = server.journal.wait_for(1)
    assert call.outcome in ("cancelled", "deadline")
    with connect(server.address) as stub:
        eventually(lambda: not stub.GetLoads(pb.GetLoadsRequest()).loads[0].num_total_reqs, 10)


def test_aborting_an_id_lets_a_longer_id_finish(server):
    server.script(Rule(request_id="job-10", text="all of it", stall_after_tokens=1))
    client = server.client()
    other = client.stream("hi", request_id="job-10")
    server.journal.wait_for(1, "stalled")
    first = client.stream("hi", request_id="job-1", **LONG | {"n": 2})
    next(first)
    assert client.abort("job-1")
    assert [each.finish_reason for each in first.result().completions] == ["abort"] * 2
    server.release_stalls()
    (completion,) = other.result().completions
    assert (completion.text, completion.finish_reason) == ("all of it", "stop")


def test_a_refused_flush_leaves_the_running_answer_unchanged():
    fields = {"max_new_tokens": 100, "ignore_eos": True, "stream": True}
    with serve() as server, connect(server.address) as stub:
        (expected,) = completes(stub.Generate(request(range(40), **fields)))
        running = stub.Generate(request(range(40), **fields | {"max_new_tokens": None}))
        ids = list(next(running).chunk.token_ids)
        assert not stub.FlushCache(common.FlushCacheRequest()).success
        (later,) = completes(stub.Generate(request(range(40), **fields)))
        ids += [next(running).chunk.token_ids[0] for _ in range(99)]
        running.cancel()
    assert later.cached_tokens == 32 and later.output_ids == expected.output_ids == ids
