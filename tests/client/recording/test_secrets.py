"""Credentials leave a call, and nothing else in it changes."""

import json

import pytest

from sglang_scheduler._recording import file, schemas
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.secret_text import redacted_text
from sglang_scheduler._recording.secrets import keys_in, redacted
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.recorded_engines import ENGINES

SGLANG = "/sglang.grpc.scheduler.SglangScheduler/"
SIGNED = "https://ann:hunter2@files.test/a.png?X-Amz-Signature=hunter2&v=1"
UNSIGNED = "https://<redacted>@files.test/a.png?<redacted>"


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        (f"cannot fetch {SIGNED}: 403", f"cannot fetch {UNSIGNED}: 403"),
        ("redis://:p@ss@cache.test:6379/0", "redis://<redacted>@cache.test:6379/0"),
        ("https://a.test/b?sig=x&next=https://c.test/", "https://a.test/b?<redacted>"),
        ("Args(api_key='a b', admin_api_key=None)", "Args(api_key=<redacted>, admin_api_key=None)"),
        ("serve --api-key hunter2 --port 1", "serve --api-key <redacted> --port 1"),
        ("HF_TOKEN=hunter2 serve", "HF_TOKEN=<redacted> serve"),
        ("Authorization: Bearer hunter2", "Authorization: <redacted>"),
        ("Authorization: Token hunter2", "Authorization: <redacted>"),
        ("Cookie: a=hunter2; b=hunter2 failed", "Cookie: <redacted> failed"),
        ("api_key=['hunter2', 'hunter2'], tp=1", "api_key=<redacted>, tp=1"),
        ("api_key=b'hunter2', secret=Text('hunter2')", "api_key=<redacted>, secret=<redacted>"),
        (r'bad "{\"api_key\": \"hunter2\"}"', r'bad "{\"api_key\": <redacted>}"'),
        ("ran ['--api-key', 'hunter2', '-v']", "ran ['--api-key', <redacted>, '-v']"),
        ('["--api-key", "hunter2", "-v"]', '["--api-key", "<redacted>", "-v"]'),
        ("serve --api-key hunter2 hunter22 --port 1", "serve --api-key <redacted> --port 1"),
        ("ran ['--api-key', 'a', 'b', '--tp', '2']", "ran ['--api-key', <redacted>, '--tp', '2']"),
        ('["--api-key", "a", "b"]', '["--api-key", "<redacted>", "<redacted>"]'),
        ("url: /a?X-Amz-Signature=hunter2&v=1", "url: /a?X-Amz-Signature=<redacted>&v=1"),
        ("url: /a?v=1&sig=hunter2 failed", "url: /a?v=1&sig=<redacted> failed"),
        ("got Bearer abcdefgh123==", "got Bearer <redacted>"),
        ('{"a":[{"secretKey":7}],"b":1}', '{"a": [{"secretKey": "<redacted>"}], "b": 1}'),
        ('{"api_key":null,"max_tokens":3,"eos_token":"</s>"}', None),
        ("invalid token: 99999, see https://docs.test/a", None),
    ],
)
def test_text(text, stored):
    call = Call("/a.B/C", details=text)
    assert redacted(call).details == (stored or text)
    assert redacted(redacted(call)) == redacted(call)  # A replay does it to the stored text again.


def test_a_command_line_in_a_struct():
    def info(*keys):
        argv = ["serve", "--api-key", *keys, "--port", 1]
        message = pb.GetServerInfoResponse()
        message.server_args.update({"argv": argv})
        return message.SerializeToString()

    call = Call(SGLANG + "GetServerInfo", replies=[info("a", "b")])
    assert redacted(call).replies == [info("<redacted>", "<redacted>")]


@pytest.mark.parametrize(
    "piece", ["://", "://a", "secret", "--", "bearer ", "[", "?", "&sig", "\\"]
)
def test_a_long_text_without_a_secret_ends(piece):
    """A pattern that backtracks over the whole text would take minutes on these."""
    assert redacted_text(piece * 20_000 + " ") == piece * 20_000 + " "


@pytest.mark.parametrize("method", [SGLANG + "GetServerInfo", "/new.Service/Info"])
def test_a_servers_settings(method):
    def settings(key, number, url):
        extra = json.dumps({"password": key, "size": 1})
        flags = {"api_key": key, "watermark_key": number, "ssl_keyfile_password": key}
        return flags | {"extra": extra, "more": [{"url": url}], "admin_api_key": None, "tp": 2}

    reply = pb.GetServerInfoResponse(server_type="grpc")
    reply.server_args.update(settings("hunter2", 1234, SIGNED))

    (stored,) = redacted(Call(method, [b""], [reply.SerializeToString()])).replies

    reply.server_args.update(settings("<redacted>", "<redacted>", UNSIGNED))
    assert pb.GetServerInfoResponse.FromString(stored) == reply


@pytest.mark.parametrize(
    ("method", "protocol", "fields"),
    [
        *(
            (SGLANG + "Generate", protocol, lambda url: {"mm_inputs": {"image_urls": [url]}})
            for protocol in ("sglang", "sglang-0.5.3rc0", "sglang-0.5.3rc2")
        ),
        ("/vllm.Inference/Generate", "", lambda url: {"text": SIGNED, "media": [{"url": url}]}),
        (
            "/sglang.api.v1.SglangService/Generate",
            "",
            lambda url: {"text": {"one": SIGNED}, "image_data": {"item": {"source": url}}},
        ),
        (f"/{schemas.ADMIN_SERVICE}/UpdateWeightsFromUrls", "", lambda url: {"urls": [url]}),
    ],
)
def test_a_signed_url_is_taken_from_a_request_but_not_from_its_prompt(method, protocol, fields):
    kind = schemas.message_types(method, protocol)[0]
    (stored,) = redacted(Call(method, [kind(**fields(SIGNED)).SerializeToString()])).requests
    assert kind.FromString(stored) == kind(**fields(UNSIGNED))


def test_a_key_that_the_server_says_back():
    metadata = [("authorization", "Bearer sk-123456"), ("x-team-token", "tk-123456")]
    keys = keys_in([*metadata, ("x-request-id", "harmless-id")])
    trailers = [("set-cookie", "a=b"), ("why", "tk-123456"), ("why-bin", b"\x0a\x09sk-123456")]
    call = Call("/a.B/C", [], [b"harmless-id sk-123456"], "UNKNOWN", "bad sk-123456", trailers)

    stars = "*" * 9
    assert redacted(call, keys) == Call(
        *("/a.B/C", [], [f"harmless-id {stars}".encode()], "UNKNOWN", f"bad {stars}"),
        [("set-cookie", "<redacted>"), ("why", stars), ("why-bin", b"\x0a\x09" + stars.encode())],
    )


def test_a_message_that_is_nested_without_end_is_stored():
    data = b"token"
    for _ in range(2000):
        data = b"\x0a" + bytes([len(data) & 0x7F | 0x80, len(data) >> 7]) + data
    assert redacted(Call("/a.B/C", [data])).requests == [data]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_what_a_real_engine_sent_without_a_key_keeps_every_byte(engine):
    assert [call.case for call in file.read(engine.path) if redacted(call) != call] == []
