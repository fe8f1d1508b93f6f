"""Rules, the journal, and what becomes of a request when its caller or the server stops."""

import contextlib
import http.client
import signal

import pytest
import uvloop

from sglang_ref_server.testing import Server
from sglang_ref_server.worker import limits
from sglang_scheduler import AdminClient, AsyncSchedulerClient, Rule
from tests.support.http import events, get, opened, post, stream
from tests.support.servers import COMMAND, eventually, serve, spawn

PROMPT = [5, 6, 7]


def body(count=4, **fields):
    params = {"max_new_tokens": count, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": params, **fields}


def test_the_journal_has_the_body_and_the_headers_but_no_credentials(sim):
    sent = body(rid="one")
    post(sim, "/generate", sent, key="k", headers={"X-Trace": "t\xff", "Cookie": "c"}).ok()
    (call,) = sim.admin.journal
    assert (call.request_id, list(call.prompt_ids), call.outcome) == ("one", PROMPT, "finished")
    assert call.request == sent
    assert call.metadata["x-trace"] == "t\ufffd"
    assert {"authorization", "cookie"}.isdisjoint(call.metadata)


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"status": "UNAVAILABLE"}, 503),
        ({"status": "RESOURCE_EXHAUSTED"}, 429),
        ({"status": "DATA_LOSS"}, 500),
        ({"error": 418}, 418),
    ],
)
def test_a_rule_fails_a_call_with_its_status(sim, fault, status):
    sim.admin.script(Rule(**fault, message="as asked", fail_after_tokens=2))
    reply = post(sim, "/generate", body())
    assert (reply.status, reply.message) == (status, "as asked")
    *frames, last = events(sim, "/generate", body(stream=True))
    assert len(frames[-1]["output_ids"]) == 2
    assert (last["error"]["code"], last["error"]["message"]) == (status, "as asked")


def test_an_in_band_error_needs_no_such_error_in_the_grpc_protocol():
    with serve("sim", http_port=0, protocol="vllm", enable_admin=True) as server:
        with AdminClient(server.address) as admin:
            admin.script(Rule(error=429))
        assert post(server, "/generate", body()).status == 429


def test_a_rule_drops_the_connection(sim):
    sim.admin.script(Rule(drop_after_tokens=2))
    with pytest.raises(ConnectionError):
        post(sim, "/generate", body())
    with opened(sim, "POST", "/generate", body(stream=True)) as connection:
        reply = connection.getresponse()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()
    assert [call.outcome for call in sim.admin.journal.wait_for(2)] == ["fault"] * 2


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_closed_connection_frees_the_work(sim, streams, is_paused):
    sim.admin.set_state(step_delay_s=0.01)
    if is_paused:
        sim.admin.pause("in_place")
    with opened(sim, "POST", "/generate", body(2000, stream=streams)):
        eventually(lambda: getattr(sim.admin.state(), "waiting" if is_paused else "running"))
    assert sim.admin.journal.wait_for(1)[0].outcome == "cancelled"
    eventually(lambda: not ((s := sim.admin.state()).used_pages or s.running or s.waiting))


@pytest.mark.thorough
def test_a_caller_who_does_not_read_is_parked_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_TOKENS", 16)
    with serve("sim", http_port=0) as server:
        # Each frame repeats the id, so few of them fill the sockets' buffers.
        sent = body(1500, stream=True, rid="r" * 1000, return_logprob=True)
        with stream(server, "/generate", sent) as frames:
            load = server.worker.load
            eventually(lambda: load().engine.parked and server.worker.engine.open_requests)
            assert post(server, "/generate", body()).status == 200
            assert load().engine.generated_tokens < 1500
            *_, last = frames
        assert len(last["output_ids"]) == 1500


@pytest.mark.thorough
def test_a_signal_lets_open_requests_finish_and_refuses_new_ones():
    flags = ("--model-path", "sim", "--http-port", 0, "--enable-admin")
    with (
        spawn(*flags, "--incremental-streaming-output") as server,
        AdminClient(server.address) as admin,
    ):
        admin.set_state(step_delay_s=0.05)
        with stream(server, "/generate", body(2000, stream=True)) as frames:
            count = len(next(frames)["output_ids"])
            server.send_signal(signal.SIGTERM)
            eventually(lambda: get(server, "/health").status == 503)
            assert post(server, "/generate", body()).status == 503
            admin.set_state(step_delay_s=0)
            assert count + sum(len(frame["output_ids"]) for frame in frames) == 2000
        assert server.wait() == 0


@pytest.mark.thorough
def test_each_worker_has_a_port_and_a_script_of_its_own():
    with Server(workers=2, http_port=0) as server:
        server.workers[1].script(Rule(status="UNAVAILABLE"))
        assert [post(each, "/generate", body()).status for each in server.workers] == [200, 503]


def test_a_client_on_uvloop_hangs_up_when_it_leaves_a_stream(sim):
    async def leave():
        async with (
            AsyncSchedulerClient(sim.http_url) as client,
            client.stream(PROMPT, max_new_tokens=9, ignore_eos=True) as stream,
        ):
            await anext(aiter(stream))

    sim.admin.script(Rule(stall_after_tokens=1))
    uvloop.run(leave())
    assert [call.outcome for call in sim.admin.journal.wait_for(1)] == ["cancelled"]


@pytest.mark.thorough
def test_a_low_soft_limit_on_open_files_turns_no_caller_away():
    command = ["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh", *COMMAND]
    with (
        spawn("--model-path", "sim", "--http-port", 0, command=command) as server,
        contextlib.ExitStack() as stack,
    ):
        crowd = [stack.enter_context(opened(server, "GET", "/model_info")) for _ in range(100)]
        assert {each.getresponse().status for each in crowd} == {200}
