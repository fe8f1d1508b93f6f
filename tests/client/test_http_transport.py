"""Both clients against a scripted HTTP server: connections, limits and failures."""

import asyncio
import gc
import math
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from sglang_scheduler import (
    AsyncSchedulerClient,
    ContextLengthError,
    IncompleteStreamError,
    ProtocolError,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from sglang_scheduler._io.http import pool, transfer
from sglang_scheduler._io.http.events import EventSplitter
from tests.support.fake_http import FakeHttp, frame
from tests.support.fake_scheduler import WAIT_S

PROMPT = [1, 2, 3]


def answer(exchange):
    exchange.frames(frame([7]), frame([7, 8], "length"))


def stall(exchange):
    if exchange.body["stream"]:
        exchange.begin_stream()
        exchange.event(frame([7]))
    exchange.hold()


@pytest.fixture
def web():
    with FakeHttp({"/generate": answer, "/health": b"", "/abort_request": b""}) as web:
        yield web


@pytest.fixture
def client(connect, web):
    return connect(web.url, max_retries=0)


def ids_of(result):
    return result.completions[0].token_ids


def failure_of(call, *args, **options):
    with pytest.raises(ServerError) as failure:
        call(*args, **options)
    return failure.value


def test_the_scheme_or_the_name_picks_the_protocol(connect, web):
    assert connect(web.url).protocol() == "sglang-http"
    assert web.received == []
    assert ids_of(connect(web.address, protocol="sglang-http").generate(PROMPT)) == [7, 8]
    web.routes["/a/b/health"] = b""
    assert connect(f"{web.url}/a/b/").health()
    assert web.received[-1].path == "/a/b/health"


@pytest.mark.parametrize(
    "rest", ["", "localhost:port", "localhost:99999", "localhost/?a=1", "localhost/a b", "[::1"]
)
def test_a_bad_url_is_refused_at_once(rest):
    with pytest.raises(ValueError, match="HTTP target must be"):
        SchedulerClient(f"http://{rest}")


def test_a_url_takes_no_password_and_no_other_protocol(web):
    with pytest.raises(ValueError, match="api_key") as refusal:
        SchedulerClient(f"http://me:hunter2@{web.address}")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(ValueError, match="sglang-http, not 'vllm'"):
        SchedulerClient(web.url, protocol="vllm")


def test_only_an_http_target_loads_the_http_library(web):
    code = f"""
import sys, sglang_scheduler, sglang_scheduler.cli
def loaded():
    ours = ("sglang_scheduler._io.http", "sglang_scheduler._wire.http")
    return [name for name in ("httpx2", "anyio", "h11", *ours) if name in sys.modules]
sglang_scheduler.SchedulerClient("{web.address}", protocol="sglang-api-v1").close()
assert not loaded(), loaded()
assert "sglang_scheduler._wire.control" not in sys.modules  # Only AdminClient needs it.
assert sglang_scheduler.SchedulerClient("{web.url}").health() and len(loaded()) == 5
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_key_and_the_metadata_are_headers(connect, web):
    client = connect(web.url, api_key="k", metadata={"X-Team": "a"})
    client.generate(PROMPT, metadata={"x-job": "b"})
    wanted = {"authorization": "Bearer k", "x-team": "a"}
    assert all(each.headers.items() >= wanted.items() for each in web.received)
    assert web.received[-1].headers["x-job"] == "b"
    with pytest.raises(ValueError, match="content-length"):
        client.generate(PROMPT, metadata={"content-length": "1"})


def test_a_redirect_is_not_followed(connect, web):
    with FakeHttp() as other:
        web.routes["/health"] = lambda e: e.reply(b"", 307, location=f"{other.url}/health")
        assert "redirects" in failure_of(connect(web.url, api_key="k").health).message
        assert other.received == []


def test_a_proxy_is_used_only_for_other_machines(connect, web, monkeypatch):
    with FakeHttp({"http://worker.invalid:1/health": b""}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert connect(web.url).health()
        assert proxy.received == []
        assert connect("http://worker.invalid:1").health()
        assert len(proxy.received) == 1


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"error": {"message": "why"}}, StatusCode.INVALID_ARGUMENT),
        (400, {"error": "why"}, StatusCode.INVALID_ARGUMENT),
        (400, {"object": "error", "message": "why"}, StatusCode.INVALID_ARGUMENT),
        (401, {"error": "why"}, StatusCode.UNAUTHENTICATED),
        (403, {"error": "why"}, StatusCode.PERMISSION_DENIED),
        (404, {"error": {"message": "why"}}, StatusCode.NOT_FOUND),
        (429, b"why\n", StatusCode.RESOURCE_EXHAUSTED),
        (500, b"why", StatusCode.INTERNAL),
        (503, {"detail": "why"}, StatusCode.UNAVAILABLE),
    ],
)
def test_a_refusal_has_grpcs_code(client, web, status, body, code):
    web.routes["/generate"] = lambda exchange: exchange.reply(body, status)
    error = failure_of(client.generate, PROMPT)
    assert (error.code, error.message) == (code, "why")


def test_other_failures_have_the_usual_classes(client, web):
    words = "The input (9 tokens) is longer than the model's context length (8 tokens)."
    web.routes["/generate"] = lambda e: e.frames({"error": {"message": words, "code": 400}})
    with pytest.raises(ContextLengthError):
        client.stream(PROMPT).result()
    with pytest.raises(UnsupportedError, match=r"sglang-http.* lacks /v1/loads"):
        client.loads(dp_rank=0)
    web.routes["/generate"] = lambda exchange: exchange.frames(frame([7]))
    with pytest.raises(IncompleteStreamError):
        client.stream(PROMPT).result()
    for reply in (b"<html>", [], frame(["7"], "stop"), frame([7], "stop", prompt_tokens="3")):
        web.routes["/generate"] = reply
        with pytest.raises(ProtocolError, match="/generate sent"):
            client.generate(PROMPT)


def test_a_broken_stream_keeps_what_came_and_is_not_retried(connect, web):
    def break_off(exchange):
        exchange.begin_stream()
        exchange.event(frame([7]))
        exchange.close_connection = True

    web.routes["/generate"] = break_off
    error = failure_of(connect(web.url).stream(PROMPT).result)
    assert (error.code, ids_of(error.partial)) == (StatusCode.UNAVAILABLE, [7])
    assert len(web.bodies("/generate")) == 1


def test_an_unavailable_server_is_tried_again(connect, web, monkeypatch):
    monkeypatch.setattr("sglang_scheduler._transport._FIRST_PAUSE_S", 0.001)
    turns = iter([lambda e: e.reply(b"", 503), lambda e: e.connection.shutdown(2), answer])
    web.routes["/generate"] = lambda exchange: next(turns)(exchange)
    assert ids_of(connect(web.url).generate(PROMPT)) == [7, 8]


def test_an_unhealthy_server_differs_from_an_absent_one(client, connect, web):
    web.routes["/health"] = lambda exchange: exchange.reply(b"starting", 503)
    assert (bool(health := client.health()), health.message) == (False, "starting")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        absent = connect(f"http://127.0.0.1:{unheard.getsockname()[1]}", max_retries=0)
        error = failure_of(absent.health)
    assert error.code is StatusCode.UNAVAILABLE and "refused" in error.message


def test_a_limit_beyond_the_context_is_dropped_and_a_stream_gets_a_new_id(client, web):
    def limit(exchange):
        error = {"error": {"message": "Requested token count exceeds it", "code": 400}}
        if exchange.body["sampling_params"]["max_new_tokens"] is None:
            return answer(exchange)
        return exchange.frames(error) if exchange.body["stream"] else exchange.reply(error, 400)

    web.routes["/generate"] = limit
    assert ids_of(client.generate(PROMPT, request_id="a")) == [7, 8]
    assert client.stream(PROMPT, request_id="b").result().request_id == "b"
    assert [body["rid"] for body in web.bodies("/generate")] == ["a", "a", "b", "b-again"]


@pytest.mark.parametrize("is_cumulative", [True, False])
def test_either_kind_of_frame_gives_each_token_once(client, web, is_cumulative):
    def of(ids, total, finish=None):
        scores = [[None if i == 9 else -i, i, chr(90 + i)] for i in ids]
        text = "".join(entry[2] for entry in scores)
        return frame(ids, finish, total=total, text=text, output_token_logprobs=scores)

    last = of([7, 8, 9] if is_cumulative else [8, 9], 3, "length")
    web.routes["/generate"] = lambda exchange: exchange.frames(of([7], 1), last)
    *deltas, end = client.stream("Hi", logprobs=True)
    assert [(each.token_ids, each.text) for each in deltas] == [([7], "a"), ([8, 9], "bc")]
    assert [(each.logprob, each.text) for each in end.logprobs] == [
        (-7, "a"),
        (-8, "b"),
        (-math.inf, "c"),
    ]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_may_be_cut_anywhere(ending):
    data = b": ping\n\nevent: x\ndata: a\ndata:  b\n\ndata:c\n\ndata: half".replace(b"\n", ending)
    for size in range(1, len(data) + 1):
        splitter = EventSplitter()
        pieces = (data[at : at + size] for at in range(0, len(data), size))
        assert [event for piece in pieces for event in splitter.feed(piece)] == [b"a\n b", b"c"]


def test_a_reply_or_an_event_has_a_limit(client, web, monkeypatch):
    def endless(exchange, piece):
        exchange.begin_stream()
        while True:
            exchange.write(piece)

    monkeypatch.setattr(transfer, "MAX_MESSAGE_BYTES", limit := 1 << 12)
    web.routes["/health"] = b"x" * limit
    assert client.health()
    web.routes["/health"] = b"x" * (limit + 1)
    assert failure_of(client.health).code is StatusCode.RESOURCE_EXHAUSTED
    for piece in (b"x" * 1000, b"data: " + b"x" * 1000 + b"\n"):
        web.routes["/generate"] = lambda exchange, piece=piece: endless(exchange, piece)
        assert "reply is larger" in failure_of(client.stream(PROMPT).result).message
    assert "request is larger" in failure_of(client.generate, [1] * limit).message


def test_a_slow_reader_holds_the_server_back(web):
    def flood(exchange):
        exchange.begin_stream()
        exchange.connection.settimeout(0.2)
        try:
            for count in range(1, 1000):
                exchange.event(frame([7], total=count, padding="x" * 100_000))
        except TimeoutError:
            web.held.put(count)

    web.routes["/generate"] = flood
    with SchedulerClient(web.url) as client, client.stream(PROMPT) as stream:
        sent = web.held.get(timeout=WAIT_S)
        assert sent < 500
        assert all(next(stream).token_ids == [7] for _ in range(sent - 1))


def test_a_classifiers_labels_come_from_its_config(client, web, tmp_path):
    told = {"model_path": str(tmp_path), "architectures": ["BertForSequenceClassification"]}
    web.routes |= {"/model_info": told | {"is_generation": False}, "/server_info": {}}
    web.routes |= {"/v1/models": {"data": []}, "/encode": [{"embedding": 0.5}]}
    assert client.rerank("a", ["b"])[0].score == 0.5
    web.routes["/encode"] = [{"embedding": [0, 1]}]
    with pytest.raises(UnsupportedError, match="one score"):
        client.rerank("a", ["b"])
    web.routes["/encode"] = {"embedding": [0, 1]}
    with pytest.raises(UnsupportedError, match="no labels"):
        client.classify("a")
    (tmp_path / "config.json").write_text('{"id2label": {"0": "no", "1": "yes"}}')
    assert client.classify("a").label == "yes"


def test_empty_text_is_never_sent(client, web):
    """SGLang dies of it."""
    for call in (client.generate, client.embed):
        with pytest.raises(ValueError, match="at least one token"):
            call("")
    assert web.bodies("/generate") == web.bodies("/encode") == []


def test_a_connection_is_used_again(client, web):
    client.health(), client.generate(PROMPT), client.stream(PROMPT).result()
    used = [each for each in web.received if each.path in ("/health", "/generate")]
    assert used[1].port == used[2].port


def test_a_connection_that_sat_idle_on_a_blocked_loop_is_not_used(web, monkeypatch):
    async def ask_twice():
        async with AsyncSchedulerClient(web.url) as client:
            await client.health()
            await asyncio.sleep(0)  # The pool's task begins to wait.
            time.sleep(0.06)
            await client.health()

    monkeypatch.setattr(pool, "_IDLE_S", 0.05)
    asyncio.run(ask_twice())
    first, second = web.received
    assert first.port != second.port


def test_leaving_a_stream_closes_its_connection(web):
    async def leave():
        async with AsyncSchedulerClient(web.url) as client:
            async with client.stream(PROMPT) as stream:
                await anext(stream)
            await asyncio.to_thread(web.left.get, timeout=WAIT_S)
            web.held.get()
            task = asyncio.create_task(client.generate(PROMPT))
            await asyncio.to_thread(web.held.get, timeout=WAIT_S)
            task.cancel()
            await asyncio.to_thread(web.left.get, timeout=WAIT_S)
            assert task.cancelled()

    web.routes["/generate"] = stall
    asyncio.run(leave())
    with SchedulerClient(web.url) as client:
        with client.stream(PROMPT) as stream:
            next(stream)
        web.left.get(timeout=WAIT_S)
        assert stream.result().completions[0].finish_reason == "abort"
        next(client.stream(PROMPT))  # It is dropped.
        web.left.get(timeout=WAIT_S)


def test_a_deadline_covers_a_reply_that_keeps_coming(client, web):
    def trickle(exchange):
        exchange.begin_stream()
        while not threading.Event().wait(0.01):
            exchange.write(b": ping\n\n")

    web.routes["/generate"] = trickle
    error = failure_of(lambda: client.stream(PROMPT, timeout_s=0.1).result())
    assert error.code is StatusCode.DEADLINE_EXCEEDED


def test_closing_the_client_ends_a_call_that_has_no_headers_yet(web):
    web.routes["/generate"] = stall
    with ThreadPoolExecutor(1) as thread:
        with SchedulerClient(web.url) as client:
            waiting = thread.submit(client.generate, PROMPT)
            web.held.get(timeout=WAIT_S)
        assert failure_of(waiting.result).code is StatusCode.CANCELLED
    web.left.get(timeout=WAIT_S)
    assert failure_of(client.health).code is StatusCode.CANCELLED


def test_an_abort_names_each_samples_call(client, web):
    web.routes["/generate"] = stall
    with client.stream(PROMPT, n=3, request_id="job") as stream:
        assert client.abort(stream.request_id)
    assert [body["rid"] for body in web.bodies("/abort_request")] == ["job", "job-1", "job-2"]


@pytest.mark.thorough
def test_no_pool_limits_the_open_streams(client, web):
    count = 120  # httpx's own pool stops at 100.
    everyone = threading.Barrier(count)
    web.routes["/generate"] = lambda exchange: (everyone.wait(WAIT_S), answer(exchange))
    results = client.generate_many([PROMPT] * count, concurrency=count)
    assert list(map(ids_of, results)) == [[7, 8]] * count


def test_a_client_serves_one_loop_after_another_and_leaves_nothing_open(web, recwarn):
    client, before = AsyncSchedulerClient(web.url), set(threading.enumerate())
    assert asyncio.run(client.health()) and asyncio.run(client.health())
    assert pickle.loads(pickle.dumps(SchedulerClient(web.url))).health()
    del client
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(WAIT_S)
        assert not thread.is_alive()
    assert not [each for each in recwarn if "127.0.0.1" in str(each.message)]


@pytest.mark.thorough
def test_a_forked_process_has_its_own_connections(web):
    web.routes["/generate"] = stall
    code = f"""
import asyncio, os, sys, sglang_scheduler as s
client, other = s.SchedulerClient("{web.url}"), s.AsyncSchedulerClient("{web.url}")
stream = client.stream([1])
assert next(stream) and client.health() and asyncio.run(other.health())
reader, writer = os.pipe()
if not (child := os.fork()):
    assert client.health() and asyncio.run(other.health())
    client.close()
    os.write(writer, b"!")
    sys.exit(sys.stdin.read() or 0)
os.close(writer)
assert os.read(reader, 1) and client.health()
stream.close()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as program:
        web.left.get(timeout=WAIT_S)  # The child still holds the socket.
    assert program.returncode == 0
