"""The limits on requests that wait, and on the tokens that wait for a reader."""

import socket

import pytest
from grpc import StatusCode

from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient
from sglang_scheduler.script import Rule
from tests.support.servers import eventually, serve
from tests.support.upstream import completes, connect, refusal, request

STREAM = {"stream": True, "ignore_eos": True, "request_id": "stalls"}
STALL = Rule(prompt_ids_prefix=[7], stall_after_tokens=1)


@pytest.fixture
def served():
    with (
        serve("sim", enable_admin=True) as server,
        connect(server.address) as stub,
        AdminClient(server.address) as admin,
    ):
        admin.script(STALL)
        yield server.worker.engine, stub, admin


def test_a_stream_is_parked_once_its_samples_together_have_too_much_unread(served):
    engine, stub, admin = served
    n, tokens = 16, limits.UNREAD_TOKENS // 16
    below = stub.Generate(request([7], n=n, max_new_tokens=tokens, **STREAM))
    eventually(lambda: engine.load.generated_tokens == n * tokens and not engine.open_requests)
    below.cancel()
    admin.journal.wait_for(1)
    above = stub.Generate(request([7], n=n, max_new_tokens=tokens + 8, **STREAM))
    eventually(lambda: engine.load.generated_tokens > 2 * n * tokens and engine.load.claimed == n)
    assert engine.load.generated_tokens < n * (2 * tokens + 8)
    admin.release_stalls()
    assert [len(end.output_ids) for end in completes(above)] == [tokens + 8] * n


def test_the_queue_counts_a_request_once_whether_it_is_parked_or_waits(served, monkeypatch):
    engine, stub, admin = served
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 8)
    admin.script(Rule(prompt_ids_prefix=[7], chunk_delay_s=3600))  # A stall would keep its place.
    admin.set_state(max_queued_requests=3, max_running_requests=1)
    calls = []
    for name in "ab":
        calls.append(stub.Generate(request([7], n=20, **STREAM | {"request_id": name})))
        eventually(lambda: engine.load.parked == 20 * len(calls))
    admin.pause("in_place")
    waiting = [stub.Generate(request(n=20, max_new_tokens=1)) for _ in range(2)]
    eventually(lambda: engine.open_requests == 4)  # One has the free place in the batch.
    assert "at most 3 requests" in refusal(stub.Generate(request()), StatusCode.RESOURCE_EXHAUSTED)
    admin.resume()
    assert [len(completes(call)) for call in waiting] == [20, 20]


def test_the_requests_that_wait_beside_the_engine_follow_the_live_settings():
    flags = {"disaggregation_mode": "decode", "disaggregation_peers": ("127.0.0.1",)}
    with (
        serve(
            "sim", enable_admin=True, max_queued_requests=0, max_running_requests=1, **flags
        ) as s,
        connect(s.address) as stub,
        AdminClient(s.address) as admin,
        socket.create_server(("127.0.0.1", 0)) as silent_peer,
    ):
        peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": silent_peer.getsockname()[1]}
        admin.set_state(max_queued_requests=2)
        calls = [stub.Generate(request(disaggregated_params=peer)) for _ in range(3)]
        eventually(lambda: s.worker.load().preparing == 3 or any(call.done() for call in calls))
        past = stub.Generate(request(disaggregated_params=peer))
        assert "3 requests wait for" in refusal(past, StatusCode.RESOURCE_EXHAUSTED)
        assert not any(call.done() for call in calls)
