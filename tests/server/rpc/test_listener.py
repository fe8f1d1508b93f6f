"""gRPC's own limits are the ones that docs/reference/limits.md states, or out of the way."""

import asyncio
import collections
import contextlib
import select
import socket
import struct
import threading
import time

import grpc
import pytest
from grpc import StatusCode

from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient
from tests.support.servers import eventually, serve, spawn
from tests.support.upstream import completes, connect, pb, refusal, request, rpc

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
SETTINGS, PING, GOAWAY, ACK = 4, 6, 7, 1


@pytest.fixture(scope="module")
def sim():
    with serve("sim") as server:
        yield server


def burst(address, count, once_refused, then):
    """Counts the statuses of simultaneous calls, and calls `then` after so many have ended."""

    async def call(stub):
        stream = stub.Generate(request([1], max_new_tokens=1))
        with contextlib.suppress(grpc.RpcError):
            assert completes([response async for response in stream])
        return await stream.code()

    async def main():
        ends = collections.Counter()
        async with grpc.aio.insecure_channel(address) as channel:
            stub = rpc.SglangSchedulerStub(channel)
            for end in asyncio.as_completed([call(stub) for _ in range(count)]):
                ends[await end] += 1
                if ends.total() == once_refused:
                    await asyncio.to_thread(then)
        return ends

    return asyncio.run(main())


@pytest.mark.slow
def test_a_burst_is_served_as_far_as_the_queue_goes_and_then_refused():
    with (
        spawn("--model-path", "sim", "--enable-admin") as server,
        AdminClient(server.address) as admin,
    ):
        admin.set_state(max_queued_requests=4300, max_running_requests=100)
        admin.pause("in_place")
        ends = burst(server.address, 4450, 50, admin.resume)
    assert ends == {StatusCode.OK: 4400, StatusCode.RESOURCE_EXHAUSTED: 50}


def test_calls_wait_for_a_busy_event_loop_however_many_they_are():
    with serve("sim") as server, connect(server.address) as stub:
        stub.GetLoads(pb.GetLoadsRequest())
        with server.loop_held():
            # gRPC by itself would cancel a fifth of the last of these.
            calls = [stub.GetLoads.future(pb.GetLoadsRequest()) for _ in range(1400)]
        assert {call.code() for call in calls} == {StatusCode.OK}


def test_headers_are_taken_up_to_the_limit_and_never_at_random(sim):
    def call(size):
        return stub.Generate(request(max_new_tokens=1), metadata=[("padding", "x" * size)])

    with connect(sim.address) as stub:
        for _ in range(10):  # gRPC's own headers take the rest.
            assert completes(call(limits.HEADER_BYTES - 1000))
        assert "metadata size" in refusal(call(limits.HEADER_BYTES), StatusCode.RESOURCE_EXHAUSTED)


@pytest.mark.slow
def test_a_request_may_fill_a_message(sim):
    with grpc.insecure_channel(sim.address) as channel:
        generate = channel.unary_stream("/sglang.grpc.scheduler.SglangScheduler/Generate")
        # Zeros take the sender no memory, and only a message that arrived can be found invalid.
        assert "not a valid" in refusal(generate(bytes(limits.MESSAGE_BYTES)))
        call = generate(bytes(limits.MESSAGE_BYTES + 1))
        assert "larger than max" in refusal(call, StatusCode.RESOURCE_EXHAUSTED)


def dial(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)))


def answered_pings(address, count, pause_s):
    """Pings over bare HTTP/2, and counts the answers until the server says to go away."""

    def send(kind, flags=0, payload=b""):
        peer.sendall(
            struct.pack(">I", len(payload))[1:] + bytes([kind, flags, 0, 0, 0, 0]) + payload
        )

    with dial(address) as peer, peer.makefile("rb") as frames:
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        send(SETTINGS)
        for answered in range(count):
            send(PING, payload=bytes(8))
            while (header := frames.read(9))[3:5] != bytes([PING, ACK]):
                if header[3] == GOAWAY:
                    return answered
                frames.read(int.from_bytes(header[:3], "big"))
            frames.read(8)
            time.sleep(pause_s)
    return count


def test_a_caller_that_pings_too_often_is_sent_away(sim, monkeypatch):
    assert answered_pings(sim.address, 3, 0) == 3
    assert answered_pings(sim.address, 10, 0) in (3, 4)
    monkeypatch.setattr(limits, "CALLER_PING_SECONDS", 0.02)
    with serve("sim") as server:
        assert answered_pings(server.address, 6, 0.03) == 6


@contextlib.contextmanager
def cable(address):
    """Yields an address that leads to `address`, and an event that cuts the line in silence."""
    cut, done = threading.Event(), threading.Event()

    def relay():
        with listener.accept()[0] as near, dial(address) as far:
            while not cut.is_set():
                for end in select.select([near, far], [], [], 0.01)[0]:
                    (far if end is near else near).sendall(end.recv(1 << 16))
            done.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay, daemon=True)).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", cut
        finally:
            cut.set()
            done.set()
    thread.join()


@pytest.mark.slow
def test_a_peer_that_vanishes_is_freed_and_one_that_is_slow_or_idle_is_not(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 64)
    monkeypatch.setattr(limits, "PEER_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(limits, "PEER_ANSWER_SECONDS", 2)
    fields = {"stream": True, "ignore_eos": True, "max_new_tokens": 1000}
    own = [*SMALL_WINDOW, ("grpc.use_local_subchannel_pool", 1)]
    with (
        serve("sim") as server,
        cable(server.address) as (address, cut),
        connect(address, own) as vanishing,
        connect(server.address, own) as slow,
        grpc.insecure_channel(server.address, own) as idle,
    ):
        grpc.channel_ready_future(idle).result()
        idle.subscribe((states := []).append)
        engine = server.worker.engine
        kept = slow.Generate(request(request_id="s" * 500, **fields))
        lost = vanishing.Generate(request(request_id="v" * 500, **fields))
        eventually(lambda: engine.load.parked == 2)
        time.sleep(3)  # Several pings pass, and the time to answer the first.
        assert engine.open_requests == 2
        cut.set()
        eventually(lambda: engine.open_requests == 1)
        assert len(completes(kept)[0].output_ids) == 1000
        eventually(lambda: not engine.load.used_tokens)
        assert states == [grpc.ChannelConnectivity.READY]
        lost.cancel()
