"""Several samples as a call each, for a service that draws only one at a time."""

import asyncio
import gc
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from sglang_scheduler import AsyncStream, ServerError, Stream
from sglang_scheduler._io import sync_copies
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb
from tests.support.fake_scheduler import WAIT_S, status

OPTIONS = {"n": 3, "seed": 0, "timeout_s": WAIT_S}  # A copy's seed is then its index.


def token(token_id):
    return pb.GenerateResponse(outputs={"token_ids": [token_id]})


def end(reason="LENGTH"):
    return pb.GenerateResponse(outputs={"finish_info": {"finish_reason": reason}})


class Engine(grpc.GenericRpcHandler):
    """Plays each copy its own script: messages to send, and functions of the context."""

    def __init__(self):
        self.scripts, self.arrived = [], []
        self.hanging, self.left = threading.Semaphore(0), queue.SimpleQueue()

    def hang(self, context):
        ended = threading.Event()
        is_open = context.add_callback(ended.set)
        self.hanging.release()
        self.left.put(not is_open or ended.wait(WAIT_S / 2))

    def after_two_hang(self, _):
        assert all(self.hanging.acquire(timeout=WAIT_S) for _ in range(2))

    def sees_cancelled(self, count):
        return all(self.left.get(timeout=WAIT_S) for _ in range(count))

    def service(self, handler_call_details):
        def play(request, context):
            self.arrived.append(request.sampling.seed)
            for step in self.scripts[request.sampling.seed]:
                if callable(step):
                    step(context)
                else:
                    yield step.SerializeToString()

        is_generate = handler_call_details.method == "/vllm.Inference/GenerateStream"
        handler = grpc.unary_stream_rpc_method_handler(play, pb.GenerateRequest.FromString)
        return handler if is_generate else None


@pytest.fixture
def engine(request):
    engine = Engine()
    server = grpc.server(
        ThreadPoolExecutor(8), handlers=[engine], options=getattr(request, "param", ())
    )
    engine.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield engine
    server.stop(None).wait()


@pytest.fixture
def client(connect, engine):
    client = connect(engine.address, protocol="vllm-native")
    yield client
    settle(client)
    for thread in threading.enumerate():
        if sync_copies._forward.__name__ in thread.name:
            thread.join(WAIT_S)
            assert not thread.is_alive()


def settle(client):
    """Let an event loop finish what was cancelled. A task that is left running fails the test."""
    if loop := vars(client).get("_loop"):
        loop.run_until_complete(asyncio.sleep(0))
        if tasks := asyncio.all_tasks(loop):
            _, running = loop.run_until_complete(asyncio.wait(tasks, timeout=WAIT_S / 3))
            assert not running


def test_a_waiting_copy_does_not_hold_up_the_others(engine, client):
    was_read = threading.Event()
    engine.scripts = [
        [lambda _: was_read.wait(WAIT_S), token(1), end()],
        [end()],
        [token(3), end()],
    ]
    with client.stream([7], **OPTIONS) as stream:
        assert sorted(next(stream).index for _ in range(3)) == [1, 2, 2]
        was_read.set()
        assert [each.token_ids for each in stream.result().completions] == [[1], [], [3]]


@pytest.mark.parametrize("engine", [[("grpc.max_concurrent_streams", 1)]], indirect=True)
def test_long_copies_pass_a_server_that_takes_one_call_at_a_time(engine, client):
    engine.scripts = [[token(index)] * 50 + [end()] for index in range(3)]
    result = client.stream([7], **OPTIONS).result()
    assert [each.token_ids for each in result.completions] == [[0] * 50, [1] * 50, [2] * 50]


def test_one_failure_ends_the_others(engine, client):
    failing = [engine.after_two_hang, status(StatusCode.INTERNAL, "broke")]
    engine.scripts = [[engine.hang], failing, [engine.hang]]
    stream = client.stream([7], **OPTIONS)
    with pytest.raises(ServerError, match="INTERNAL: broke"):
        stream.result()
    assert engine.sees_cancelled(2)


@pytest.mark.parametrize("way", ["closed", "dropped", "disconnected"])
def test_leaving_ends_every_copy(engine, client, way):
    # The last copy sends more than is read ahead, so its forwarder is waiting for the reader.
    engine.scripts = [[engine.hang]] * 2 + [[engine.after_two_hang, *[token(1)] * 50, engine.hang]]
    stream = client.stream([7], **OPTIONS)
    next(stream)
    if way == "closed":
        stream.close()
        assert [each.finish_reason for each in stream.result().completions] == ["abort"] * 3
    elif way == "dropped":
        del stream
        gc.collect()
    else:
        client.close()
        with pytest.raises(ServerError, match="CANCELLED"):
            stream.result()
    settle(client)
    assert engine.sees_cancelled(2)


def test_a_copy_that_an_abort_missed_is_ended_too(engine, client):
    engine.scripts = [[engine.hang], [engine.after_two_hang, end("ABORTED")], [engine.hang]]
    result = client.stream([7], **OPTIONS).result()
    assert [each.finish_reason for each in result.completions] == ["abort"] * 3
    assert engine.sees_cancelled(2)


def test_a_slow_reader_loses_nothing_to_an_abort(engine, client, monkeypatch):
    looks = []
    for kind in (Stream, AsyncStream):
        monkeypatch.setattr(kind, "_call_later", lambda _, __, look: looks.append(look))
    was_read = threading.Event()
    long = [lambda _: was_read.wait(WAIT_S), *[token(1)] * 50, end()]
    engine.scripts = [[end("ABORTED")], long, long]
    stream = client.stream([7], **OPTIONS)
    next(stream)
    for _ in range(20):  # The grace passes several times over while nobody reads.
        looks.pop()()
    was_read.set()
    assert [len(each.token_ids) for each in stream.result().completions] == [0, 50, 50]


def test_all_copies_are_tried_again_while_none_has_been_heard(engine, client):
    def fail_once(context):
        engine.scripts = [[token(index), end()] for index in range(3)]
        context.abort(StatusCode.UNAVAILABLE, "busy")

    engine.scripts = [[engine.hang], [engine.after_two_hang, fail_once], [engine.hang]]
    result = client.stream([7], **OPTIONS).result()
    assert [each.token_ids for each in result.completions] == [[0], [1], [2]]
    assert sorted(engine.arrived) == [0, 0, 1, 1, 2, 2]


def test_no_copy_is_tried_again_once_one_has_been_heard(engine, client):
    was_read = threading.Event()
    failing = [lambda _: was_read.wait(WAIT_S), status(StatusCode.UNAVAILABLE)]
    engine.scripts = [[token(1), engine.hang], failing, [engine.hang]]
    stream = client.stream([7], **OPTIONS)
    next(stream)
    was_read.set()
    with pytest.raises(ServerError, match="UNAVAILABLE") as failure:
        stream.result()
    assert failure.value.partial.completions[0].token_ids == [1]
    assert engine.arrived.count(1) == 1
