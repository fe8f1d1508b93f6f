"""Pace, calls without an end, aborts, health and the drain."""

import time

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2

from sglang_ref_server.rpc.replay import playback
from sglang_scheduler import Rule, ServerError
from sglang_scheduler._recording.call import Call

from .calls import ABORT, CHECK, GENERATE, HEALTH, SERVICE, call, chunk, complete, data, pb, request

HOUR = 3600
CANCELLED = {"status": "CANCELLED", "abandoned": True}


def slow(*replies, **fields):
    """Its first reply comes at once, and the others after an hour."""
    times = {"reply_times_s": [0, *[HOUR] * (len(replies) - 1)], "duration_s": HOUR}
    return call(request(), *replies, started_at=1, **times | fields)


def begun(server, request_id="new", **options):
    stream = server.open(GENERATE, request(request_id), **options)
    assert [next(stream)] == data(chunk(7, request_id))
    return stream


def outcomes(server, count, state):
    server.admin.journal.wait_for(count, state)
    return [each.outcome for each in server.admin.journal.read()]


def test_answers_come_at_once_or_no_sooner_than_the_speed_allows(play):
    recorded, expected = slow(chunk(7), complete(7)), data(chunk(7), complete(7))
    assert play(recorded).send(GENERATE, request()).replies == expected

    server, began = play(recorded, replay_speed=HOUR / 0.05), time.monotonic()
    assert server.send(GENERATE, request()).replies == expected
    assert time.monotonic() - began >= 0.05


@pytest.mark.parametrize("ending", [CANCELLED, {"status": None}])
def test_a_call_without_an_end_stalls_until_something_ends_it(play, ending):
    server = play(slow(chunk(7), **ending))
    left, aborted, released = (begun(server, name) for name in "abc")
    assert outcomes(server, 3, "stalled") == ["stalled"] * 3

    left.cancel()
    assert server.send(ABORT, pb.AbortRequest(request_id="b")).replies == data(
        pb.AbortResponse(success=True)
    )
    assert aborted.code() is StatusCode.ABORTED
    assert outcomes(server, 2, "ended") == ["cancelled", "aborted", "stalled"]
    assert server.admin.release_stalls() == 1
    assert released.code() is StatusCode.DATA_LOSS
    assert released.details() == "the recording of call 1 ends here, before the engine had finished"


def test_a_caller_that_outstays_the_recorded_one_fails_unless_it_has_a_deadline(play, monkeypatch):
    monkeypatch.setattr(playback, "_PATIENCE_S", 0)
    server = play(call(request(), chunk(7), **CANCELLED))
    with_deadline = begun(server, timeout=HOUR)
    assert begun(server).code() is StatusCode.DATA_LOSS
    assert outcomes(server, 1, "ended") == ["stalled", "error"]
    server.admin.reset()
    assert with_deadline.code() is StatusCode.ABORTED


def test_a_stream_that_was_cancelled_after_its_last_message_ends_well(play):
    server = play(
        call(request(n=2), complete(7), complete(8), **CANCELLED),
        call(request(n=3), complete(7), complete(8), **CANCELLED),
    )
    assert server.send(GENERATE, request(n=2)).status == "OK"
    unfinished = server.open(GENERATE, request(n=3))
    assert outcomes(server, 1, "stalled") == ["finished", "stalled"] and unfinished.cancel()


def test_a_call_that_was_aborted_when_recorded_ends_in_the_engines_own_words(play):
    said = pb.AbortResponse(success=True, message="recorded-id is gone")
    server = play(
        slow(chunk(7), complete(7, reason="abort")),
        call(pb.AbortRequest(request_id="recorded-id"), said, method=ABORT, started_at=2),
        replay_speed=1,
    )
    stream = begun(server)
    got = server.send(ABORT, pb.AbortRequest(request_id="new", reason="any"))
    assert got.replies == data(pb.AbortResponse(success=True, message="new is gone"))
    assert list(stream) == data(complete(7, "new", "abort"))


def test_a_subscription_opens_and_stays_open(play):
    method = f"{SERVICE}/SubscribeKvEvents"
    server = play(Call(method, [b""], [], **CANCELLED))
    stream = server.open(method, b"")
    assert stream.initial_metadata() is not None and not stream.done()
    server.begin_drain()
    assert stream.code() is StatusCode.UNAVAILABLE


def health_of(server):
    (own,), (standard,) = (server.send(method, b"").replies for method in (HEALTH, CHECK))
    is_serving = health_pb2.HealthCheckResponse.FromString(standard).status == 1
    return pb.HealthCheckResponse.FromString(own).healthy, is_serving


def test_health_is_as_recorded(play):
    asked = pb.HealthCheckRequest()
    server = play(
        *(call(asked, pb.HealthCheckResponse(healthy=each), method=HEALTH) for each in (0, 1)),
        *(call(asked, health_pb2.HealthCheckResponse(status=n), method=CHECK) for n in (1, 2)),
    )
    assert [health_of(server) for _ in range(3)] == [(False, True), (True, False), (True, False)]
    lacking = play(call(asked, method=CHECK, status="UNIMPLEMENTED"))
    assert lacking.send(CHECK, b"").status == "UNIMPLEMENTED"


def test_a_drain_ends_stalls_refuses_new_calls_and_waits_for_paced_ones(play):
    server = play(slow(chunk(7), status=None), slow(chunk(7), complete(7)), replay_speed=1)
    stalled, paced = begun(server, "a"), begun(server, "b")
    assert health_of(server) == (True, True)

    server.begin_drain()

    assert stalled.code() is StatusCode.UNAVAILABLE
    assert health_of(server) == (False, False)
    assert server.send(GENERATE, request()).status == "UNAVAILABLE"
    assert not paced.done()
    server.send(ABORT, pb.AbortRequest(request_id="b"))
    with pytest.raises(grpc.RpcError, match="ABORTED"):
        next(paced)


def test_the_journal_has_each_request_and_rules_are_refused(play):
    server = play(call(request(), complete(7)))
    server.send(GENERATE, request("a"))
    server.send(GENERATE, request("b", [4]))
    entries = [(e.request_id, list(e.prompt_ids), e.outcome) for e in server.admin.journal.read()]
    assert entries == [("a", [1, 2, 3], "finished"), ("b", [4], "error")]
    with pytest.raises(ServerError, match="under --replay, only the recording answers"):
        server.admin.script(Rule(text="hi"))
