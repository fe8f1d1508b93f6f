"""A call through the recorder is the call without it, and the file has what passed."""

import contextlib
import queue
import threading
import time
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest

from sglang_scheduler._recording import file, recorder, upstream
from sglang_scheduler._recording.call import Call
from tests.support.recording import handling, proxy, send, untimed

# The proxy treats an RPC that is known to take one request apart from all others.
ONE_REQUEST, ANY = "/vllm.Inference/GenerateStream", "/any.Service/Method"
both_kinds = pytest.mark.parametrize("method", [ONE_REQUEST, ANY])
MIB = bytes(1 << 20)


@pytest.fixture
def through(tmp_path):
    """Puts the proxy in front of a handler."""
    path = tmp_path / "calls.jsonl"
    with contextlib.ExitStack() as stack:

        def through(handle, **limits):
            target = stack.enter_context(handling(lambda _, *arguments: handle(*arguments)))
            proxying = stack.enter_context(contextlib.ExitStack())
            address = proxying.enter_context(proxy(target, path, **limits))
            channel = stack.enter_context(grpc.insecure_channel(address))
            return SimpleNamespace(channel=channel, path=path, stop=proxying.close)

        yield through


def once_recorded(path, condition):
    while not condition(calls := file.read(path)):
        time.sleep(0.005)
    return calls


def hang(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()


@both_kinds
@pytest.mark.parametrize("status", ["OK", "DATA_LOSS", "CANCELLED", "DEADLINE_EXCEEDED"])
def test_everything_passes_both_ways_and_the_metadata_is_not_stored(through, method, status):
    metadata = [("authorization", "Bearer k"), ("tag", "a"), ("tag", "b"), ("t-bin", b"\xff")]
    trailers, seen = [("note", "a"), ("note", "b"), ("blob-bin", b"\xfe")], {}
    details = "" if status == "OK" else "Δ\n"  # gRPC sends no text with OK.

    def handle(requests, context):
        seen.update(metadata=list(context.invocation_metadata()), left_s=context.time_remaining())
        context.send_initial_metadata([("first", "header")])
        yield from [*requests, b""]
        context.set_trailing_metadata(trailers)
        context.set_code(grpc.StatusCode[status])
        context.set_details(details)

    route = through(handle)
    expected = Call(method, [b"\0"], [b"\0", b""], status, details, trailers)
    assert send(route.channel, method, [b"\0"], metadata=metadata, timeout=1000) == expected

    assert [tuple(each) for each in seen["metadata"] if each[0] != "user-agent"] == metadata
    assert 500 < seen["left_s"] < 1100
    (call,) = file.read(route.path)
    assert untimed(call) == expected
    assert 500 < call.timeout_s < 1100
    times = [0, *call.request_times_s, *call.reply_times_s, call.duration_s]
    assert len(times) == 5 and times == sorted(times)
    assert not any(word in route.path.read_text() for word in ("Bearer", "tag", "header"))
    stream = route.channel.unary_stream(method)(b"")
    assert stream.initial_metadata() == (("first", "header"),)


def test_a_conversation_passes_one_message_at_a_time(through):
    route, requests = through(lambda requests, _: (each * 2 for each in requests)), queue.Queue()
    stream = route.channel.stream_stream(ANY)(iter(requests.get, None))
    for message in (b"a", b"b"):
        requests.put(message)
        assert next(stream) == message * 2
    requests.put(None)
    assert list(stream) == []


@both_kinds
def test_a_call_without_a_request_passes(through, method):
    route = through(lambda requests, _: iter([b"%d" % len(list(requests))]))
    assert send(route.channel, method, []).replies == [b"0"]


@both_kinds
def test_a_refusal_gets_no_headers_so_that_a_caller_may_retry(through, method, monkeypatch):
    """grpcio shows no headers as empty ones, and its own retries sometimes hang."""
    send_headers = mock.AsyncMock()
    monkeypatch.setattr("sglang_scheduler._recording.proxy._Caller.send_headers", send_headers)
    monkeypatch.setattr("sglang_scheduler._recording.proxy._REFUSAL_S", None)
    route = through(lambda _, context: context.abort(grpc.StatusCode.UNAVAILABLE, "busy"))
    assert send(route.channel, method, [b""]).details == "busy"
    send_headers.assert_not_called()


@both_kinds
def test_empty_headers_pass_before_any_reply(through, method):
    def handle(_, context):
        context.send_initial_metadata(())
        hang(context)
        yield b""

    stream = through(handle).channel.unary_stream(method)(b"")
    assert stream.initial_metadata() == () and stream.cancel()


def test_a_path_without_its_slash_leaves_the_file_readable(through):
    route = through(lambda requests, _: requests)
    send(route.channel, ANY.removeprefix("/"), [b"a"])
    assert [call.method for call in file.read(route.path)] == [ANY]


def test_a_refusal_in_the_middle_of_an_upload_keeps_its_status(through):
    route = through(lambda _, context: context.abort(grpc.StatusCode.PERMISSION_DENIED, "no"))
    for _ in range(10):
        call = send(route.channel, ANY, [b"a" * 20_000] * 100)
        assert (call.status, call.details) == ("PERMISSION_DENIED", "no")


def test_an_upload_that_is_cancelled_does_not_end_as_a_whole_one(through):
    endings, requests = queue.Queue(), queue.Queue()

    def handle(incoming, context):
        try:
            for _ in incoming:
                yield b""
            yield b"whole"
        finally:
            endings.put(None)

    route = through(handle)
    for _ in range(10):
        stream = route.channel.stream_stream(ANY)(iter(requests.get, None))
        requests.put(b"half")
        next(stream)
        stream.cancel()
        endings.get()
        requests.put(None)
        requests = queue.Queue()
    calls = once_recorded(route.path, lambda calls: sum(each.abandoned for each in calls) == 10)
    assert [call.replies for call in calls] == [[b""]] * 10


@both_kinds
@pytest.mark.parametrize("status", ["CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_caller_that_leaves_ends_the_servers_call_and_is_recorded(
    through, method, status, monkeypatch
):
    # On a busy machine the deadline may take any time to reach the proxy.
    monkeypatch.setattr("sglang_scheduler._recording.proxy._TRANSIT_S", 3600)
    ended = threading.Event()

    def handle(_, context):
        context.add_callback(ended.set) or ended.set()
        yield b"a"
        hang(context)

    route, timeout_s = through(handle), 0.1
    while True:  # A slow machine needs a longer deadline to get as far as the first reply.
        timeout = None if status == "CANCELLED" else (timeout_s := 2 * timeout_s)
        stream = route.channel.unary_stream(method)(b"q", timeout=timeout)
        with contextlib.suppress(grpc.RpcError):
            next(stream)
            break
    if status == "CANCELLED":
        stream.cancel()

    ended.wait()
    *_, call = once_recorded(route.path, lambda c: c and c[-1].replies and c[-1].status)
    assert (call.requests, call.replies) == ([b"q"], [b"a"])
    assert (call.status, call.abandoned) == (status, True)


@both_kinds
def test_a_hung_call_is_in_the_file_while_it_hangs_and_stays_open_there(
    through, method, monkeypatch
):
    monkeypatch.setattr(recorder, "PART_S", 0.01)

    def handle(_, context):
        yield b"a"
        hang(context)

    route = through(handle)
    stream = route.channel.unary_stream(method)(b"q")
    once_recorded(route.path, lambda calls: calls and calls[0].replies)
    route.stop()

    with pytest.raises(grpc.RpcError):
        list(stream)
    assert list(map(untimed, file.read(route.path))) == [Call(method, [b"q"], [b"a"], None)]


def test_a_worker_that_is_down_is_recorded(tmp_path):
    with handling(None) as gone:
        pass
    with proxy(gone, tmp_path / "a") as address, grpc.insecure_channel(address) as channel:
        statuses = [send(channel, method, [b""]).status for method in (ONE_REQUEST, ANY)]
    assert statuses == [call.status for call in file.read(tmp_path / "a")] == ["UNAVAILABLE"] * 2


@pytest.mark.parametrize(("more", "is_truncated"), [([], False), ([b"a"], True)])
def test_the_limit_on_one_call(through, more, is_truncated):
    route = through(lambda requests, _: iter([b"" for _ in requests]), max_call_bytes=2 << 20)
    assert len(send(route.channel, ANY, [MIB, MIB, *more]).replies) == 2 + len(more)
    (call,) = file.read(route.path)
    assert (call.requests, call.truncated, call.status) == ([MIB, MIB], is_truncated, "OK")


@pytest.mark.slow
def test_the_limit_on_a_message(through):
    def handle(requests, _):
        for request in requests:
            yield b"%d" % len(request) if request else bytes(most + 1)

    most, channel = upstream.MESSAGE_BYTES, through(handle, max_call_bytes=1).channel
    assert send(channel, ANY, [bytes(most)]).replies == [b"%d" % most]
    for request in (bytes(most + 1), b""):
        call = send(channel, ANY, [request])
        assert call.status == "RESOURCE_EXHAUSTED" and f"vs. {most}" in call.details


@pytest.mark.slow
def test_a_huge_upload_takes_little_memory(through):
    route = through(lambda requests, _: iter([b"%d" % sum(1 for _ in requests)]))
    tracemalloc.start()
    try:
        assert send(route.channel, ANY, [MIB] * 100).replies == [b"100"]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 24 << 20
    assert len(file.read(route.path)[0].requests) == recorder.MAX_CALL_BYTES >> 20


@pytest.mark.thorough
@both_kinds
def test_a_slow_reader_holds_the_server_back(through, method):
    sent = []

    def handle(_, context):
        while context.is_active():
            sent.append(None)
            yield MIB

    stream = through(handle, max_call_bytes=1).channel.unary_stream(method)(b"")
    next(stream)
    count = 0
    while count < (count := len(sent)) < 500:
        time.sleep(0.2)
    stream.cancel()
    assert count < 500


def test_calls_go_on_when_the_disk_is_full(through, monkeypatch, caplog):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(recorder, "call_line", fail)
    route = through(lambda requests, _: requests)
    assert [send(route.channel, ANY, [b"a"]).replies for _ in range(2)] == [[b"a"]] * 2
    assert caplog.text.count("no longer recorded: No space left") == 1
