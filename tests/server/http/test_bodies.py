"""What is refused before a route sees it, and how fields are read."""

import gzip
import http.client
import json
import logging
import socket

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.http import fields
from sglang_ref_server.http.bodies import Gauge
from sglang_ref_server.http.errors import Malformed
from sglang_ref_server.http.fields import typed, typed_list
from sglang_ref_server.worker import limits
from tests.support.http import get, post, request
from tests.support.servers import serve

HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
BODY = b'{"prompt": "a"}'


def connect(server, data=b""):
    peer = socket.create_connection(("127.0.0.1", int(server.http_url.rpartition(":")[2])))
    peer.sendall(data)
    return peer


def answer(peer):
    with http.client.HTTPResponse(peer) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read()).get("message", "")


def raw(server, data):
    with connect(server, data) as peer:
        return answer(peer)


def chunked(*pieces):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunks


def test_unknown_paths_and_methods_have_sglangs_shapes(sim):
    missing, wrong = get(sim, "/nothing"), request(sim, "DELETE", "/flush_cache")
    assert (missing.status, missing.json()) == (404, {"detail": "Not Found"})
    assert (wrong.status, wrong.json()) == (405, {"detail": "Method Not Allowed"})
    assert wrong.headers["Allow"] == "GET, POST"
    assert post(sim, "/v1/responses", {}).message.endswith("does not serve /v1/responses")
    assert get(sim, "/v1/models/%ff%00").status == get(sim, "/%ff").status == 404


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"null", BODY + b"x", b"\xef\xbb\xbf" + BODY),
        BODY.decode().encode("utf-16"),
        *(b'{"prompt": "a", "x": %b}' % each for each in (b"NaN", b"-Infinity", b"1e999")),
        *(
            b'{"prompt": "%b"}' % each
            for each in (b"\\ud800", b"\\udc00a", b"\xff", b"\xed\xa0\x80")
        ),
        pytest.param(b'{"x": %b}' % (b"1" * 5000), id="a long number"),
    ],
)
def test_a_body_must_be_a_json_object(sim, body):
    reply = post(sim, "/tokenize", body)
    assert reply.status == 400 and reply.message.startswith("body: ")
    shape = {"object": "error", "type": "Bad Request", "param": None, "code": 400}
    assert reply.json() == shape | {"message": reply.message}


def test_a_body_must_say_that_it_is_json(sim):
    def send(kind):
        return post(sim, "/tokenize", BODY, headers={"Content-Type": kind})

    assert send("Application/JSON; charset=utf-8").status == 200
    for kind in (None, "text/plain", "application/x-www-form-urlencoded"):
        assert send(kind).message == "Content-Type: must be application/json"


def test_a_compressed_body_is_refused(sim):
    reply = post(sim, "/tokenize", gzip.compress(BODY), headers={"Content-Encoding": "gzip"})
    assert reply.status == 415


def test_a_body_may_fill_a_message_and_is_refused_before_it_ends(sim, monkeypatch):
    announced = HEAD + b"Content-Length: %d\r\n\r\n" % (limits.MESSAGE_BYTES + 1)
    assert raw(sim, announced)[0] == 413
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 1 << 20)
    full = BODY.ljust(limits.MESSAGE_BYTES)
    assert post(sim, "/tokenize", full).status == raw(sim, chunked(full, b""))[0] == 200
    assert post(sim, "/tokenize", full + b" ").status == raw(sim, chunked(full, b" "))[0] == 413


def test_a_caller_who_asks_first_is_told_to_go_on(sim):
    head = HEAD + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(BODY)
    with connect(sim, head) as peer:
        assert peer.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        peer.sendall(BODY)
        assert answer(peer)[0] == 200


def test_headers_have_limits(sim):
    def send(*values):
        lines = b"".join(b"%03d: %b\r\n" % pair for pair in enumerate(values))
        return raw(sim, b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % lines)[0]

    room = limits.HEADER_BYTES - len("Hostlocalhost000")
    assert (send(b"a" * room), send(b"a" * (room + 1))) == (200, 431)
    assert send(b"a" * 2 * room) == 400
    many = [b"a"] * (limits.HEADERS - 1)
    assert (send(*many), send(*many, b"a")) == (200, 400)


def test_what_is_not_http_is_neither_repeated_nor_logged(sim, caplog):
    caplog.set_level(logging.DEBUG)
    for data in (b"secret\r\n\r\n", HEAD + b"secret\x00: a\r\n\r\n", chunked() + b"secret\r\n"):
        status, message = raw(sim, data)
        assert status == 400 and "secret" not in message
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("JSON_DEPTH", lambda count: b"[" * (count - 1) + b"]" * (count - 1)),
        ("JSON_PARTS", lambda count: b"[%b0]" % (b"{}," * (count - 4))),
        ("JSON_VALUES", lambda count: b"[%b0]" % (b"0," * (count - 2))),
    ],
)
def test_the_size_of_a_json_value_has_limits(sim, name, extra):
    def send(count):
        return post(sim, "/tokenize", b'{"prompt": "[,{:\\"", "x": %b}' % extra(count))

    limit = getattr(limits, name)
    assert send(limit).status == 200
    assert f" over {limit} " in send(limit + 1).message


TEXTS = st.text('"\\[]{},:a', max_size=5)
VALUES = st.recursive(
    TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=6
)


def parts_of(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(parts_of, value.values()))
    return 1 + sum(map(parts_of, value)) if isinstance(value, list) else 0


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(VALUES, st.integers(1, 7))
def test_the_count_skips_strings_wherever_the_pieces_end(value, size):
    def measure(limit):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "JSON_PARTS", limit)
            gauge, data = Gauge(), json.dumps(value).encode()
            for start in range(0, len(data), size):
                gauge.add(data[start : start + size])

    measure(parts_of(value))
    with pytest.raises(Malformed):
        measure(parts_of(value) - 1)


def test_a_silent_caller_is_sent_away(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(limits, "IDLE_CONNECTION_SECONDS", 0.3)
    with (
        serve("sim", http_port=0) as server,
        connect(server) as mute,
        connect(server, HEAD) as unfinished,
        connect(server, chunked(BODY, b"")) as served,
    ):
        assert raw(server, chunked(b"{"))[0] == 408
        monkeypatch.setattr(limits, "UPLOAD_SILENCE_SECONDS", 3600)
        monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.01)
        assert raw(server, chunked(b"{"))[0] == 408
        assert answer(served)[0] == 200
        assert mute.recv(1) == unfinished.recv(1) == served.recv(1) == b""


@pytest.mark.parametrize("kind", [int, float, bool, str])
def test_values_are_converted_as_by_pydantic(kind):
    words = ("29500", " 12 ", "-1.0", "1.5", "1e3", "1_0", "true", "No", "t", "", "٣", "x")
    for value in (*words, True, False, 0, 1, 2, 1.0, 0.5, [], {}):
        try:
            expected = pydantic.TypeAdapter(kind).validate_python(value)
        except pydantic.ValidationError:
            with pytest.raises(Malformed, match=r"^field: must be"):
                typed("field", value, kind)
        else:
            assert repr(typed("field", value, kind)) == repr(expected)


def test_a_long_list_is_not_converted_item_by_item(monkeypatch):
    assert typed_list("f", [1] * 4095 + [2.0], int)[-1] == 2
    calls = []
    monkeypatch.setattr(fields, "typed", lambda *given, **_: calls.append(given) or given[1])
    assert set(map(type, typed_list("f", [0] * 4096 + [0.5], float))) == {float}
    for last, kind, problem in (
        ([2.0, "2"], int, "f[4096]: must be a whole number, got a number"),
        ([True], float, "f[4096]: must be a number, got true or false"),
        ([10**400], float, "f: has too large a number"),
    ):
        with pytest.raises(Malformed) as caught:
            typed_list("f", [1] * 4096 + last, kind)
        assert caught.value.message == problem
    assert len(calls) == 4  # These are for the lists themselves.


def test_a_reply_of_many_pieces_arrives_whole(sim):
    reply = post(sim, "/detokenize", {"tokens": [[97] * 1000] * 300})
    assert reply.ok() == {"text": ["a" * 1000] * 300}
    assert reply.headers["Content-Length"] == str(len(reply.data))
    assert "Transfer-Encoding" not in reply.headers
