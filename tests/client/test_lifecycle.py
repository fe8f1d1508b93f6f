"""Connecting, asking about the server, and every way to end a request early."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from sglang_scheduler import AsyncSchedulerClient, SchedulerClient, ServerError, _transport
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import HELLO_WORLD, WAIT_S, A, B, chunk, complete


def endings(result):
    return [(c.token_ids, c.finish_reason) for c in result.completions]


def code_of(call, *args, **kwargs):
    with pytest.raises(ServerError) as caught:
        call(*args, **kwargs)
    return caught.value.code


@pytest.mark.parametrize("healthy", [True, False])
def test_health_is_the_servers_verdict(server, connect, healthy):
    server.scripts["HealthCheck"] = [pb.HealthCheckResponse(healthy=healthy)]
    assert bool(connect(f"grpc://{server.address}").health()) is healthy


def test_model_info_holds_plain_values(server, client):
    reply = pb.GetModelInfoResponse(model_path="m", max_req_input_len=15, eos_token_ids=[1, 2])
    server.scripts["GetModelInfo"] = [reply]
    info = client.model_info()
    assert (info.model_path, info.max_req_input_len, info.eos_token_ids) == ("m", 15, [1, 2])
    assert type(info.eos_token_ids) is type(info.architectures) is list


def test_a_missing_rpc_and_a_stopped_server_are_server_errors(server, client):
    assert code_of(client.model_info) is StatusCode.UNIMPLEMENTED
    server.stop()
    assert code_of(client.generate, HELLO_WORLD) is StatusCode.UNAVAILABLE


def test_an_empty_address_is_refused(connect):
    with pytest.raises(ValueError, match="HOST:PORT"):
        connect("grpc://")


def test_leaving_the_block_cancels_the_call(server, client):
    server.play(complete([B], index=1), chunk([A]), server.hang)
    with client.stream(HELLO_WORLD, n=3) as events:
        for event in events:
            if event.index == 0:
                break
    assert server.ended.wait(WAIT_S)
    assert endings(events.result()) == [([A], "abort"), ([B], "length"), ([], "abort")]


def test_a_deadline_ends_the_call(server, client):
    server.play(server.hang)
    assert code_of(client.generate, HELLO_WORLD, timeout_s=0.2) is StatusCode.DEADLINE_EXCEEDED


def test_a_deadline_covers_fetching_the_tokenizer(server, connect):
    server.scripts["GetTokenizer"] = [server.hang]
    assert code_of(connect().generate, "Hi", timeout_s=0.2) is StatusCode.DEADLINE_EXCEEDED


def test_abort_ends_a_stream_that_the_server_leaves_open(server, client):
    server.scripts["Abort"] = [pb.AbortResponse(success=True)]
    server.play(chunk([A]), server.hang)
    with client.stream(HELLO_WORLD, request_id="job-1") as aborted:
        next(aborted)
        server.play(chunk([A]), lambda _: server.ended.wait(WAIT_S), complete([A]))
        with client.stream(HELLO_WORLD, request_id="job-10") as other:
            assert client.abort("job-1") is True
            assert endings(aborted.result()) == [([A], "abort")]
            assert endings(other.result()) == [([A], "length")]
    assert [request.request_id for request in server.requests("Abort")] == ["job-1"]


def test_abort_loses_nothing_that_a_slow_reader_has_yet_to_read(server, client, monkeypatch):
    monkeypatch.setattr(_transport, "ABORT_GRACE_S", 0.2)
    server.scripts["Abort"] = [pb.AbortResponse(success=False)]
    server.scripts["HealthCheck"] = [lambda _: time.sleep(0.5), pb.HealthCheckResponse()]
    server.play(chunk([A]), chunk([B]), complete([A, B]))
    with client.stream(HELLO_WORLD) as events:
        next(events)
        client.abort(events.request_id)
        client.health()  # Outlasts the grace, and lets an event loop run meanwhile.
        assert endings(events.result()) == [([A, B], "length")]


def test_abort_reports_an_unknown_id_and_refuses_an_empty_one(server, client):
    server.scripts["Abort"] = [pb.AbortResponse(success=False)]
    assert client.abort("unknown") is False
    with pytest.raises(ValueError, match="request_id"):
        client.abort("")  # Upstream would end every request.


def test_closing_the_client_fails_open_streams_and_later_calls(server, client):
    server.play(chunk([A]), server.hang)
    events = client.stream(HELLO_WORLD)
    next(events)
    client.close()
    assert server.ended.wait(WAIT_S)
    assert code_of(events.result) is code_of(client.health) is StatusCode.CANCELLED


def test_another_thread_can_close_a_stream(server):
    server.play(server.hang)
    with SchedulerClient(server.address) as client, ThreadPoolExecutor() as pool:
        events = client.stream(HELLO_WORLD)
        result = pool.submit(events.result)
        assert server.hanging.wait(WAIT_S)
        events.close()
        assert endings(result.result(WAIT_S)) == [([], "abort")]


def test_breaking_out_of_a_bare_loop_cancels_the_call(server):
    server.play(chunk([A]), server.hang)
    with SchedulerClient(server.address) as client:
        for _ in client.stream(HELLO_WORLD):
            break
        assert server.ended.wait(WAIT_S)


def test_breaking_out_of_a_bare_async_loop_cancels_the_call(server):
    async def main():
        async with AsyncSchedulerClient(server.address) as client:
            async for _ in client.stream(HELLO_WORLD):
                break
            return await asyncio.to_thread(server.ended.wait, WAIT_S)

    server.play(chunk([A]), server.hang)
    assert asyncio.run(main())


def test_cancelling_a_task_cancels_its_call(server):
    async def main():
        async with AsyncSchedulerClient(server.address) as client:
            task = asyncio.create_task(client.generate(HELLO_WORLD))
            assert await asyncio.to_thread(server.hanging.wait, WAIT_S)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return await asyncio.to_thread(server.ended.wait, WAIT_S)

    server.play(server.hang)
    assert asyncio.run(main())
