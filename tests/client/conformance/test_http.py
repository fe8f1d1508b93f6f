"""`check` over HTTP: on our server, and on servers whose HTTP is broken."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from tests.client.conformance.running import CHECKS, EVERYTHING, check, marked, run_one
from tests.support.servers import serve

EMBED = {name for name in CHECKS if name.startswith("embed/")}
NOT_IN_HTTP = {
    *("info/standard-health-service", "info/special-tokens-are-real"),
    *("info/server-state-is-filled", "info/tokenizer-bundle-is-intact"),
    *("sampling/zeros-mean-defaults", "batch/bad-item-harms-no-other"),
    *("validation/empty-request-id", "transport/keepalive-pings-are-allowed"),
}
META = {"id": "", "finish_reason": {"type": "length"}, "prompt_tokens": 8, "completion_tokens": 1}
FRAME = f"data: {json.dumps({'text': '', 'output_ids': [5], 'meta_info': META})}\n\n"
DONE = "data: [DONE]\n\n"
STREAMED = "stream/ends-with-one-complete"


@pytest.mark.thorough
def test_our_server_passes_all_that_the_protocol_has(checkpoint):
    with serve("sim", http_port=0, context_length=512) as server:
        # Each recipe's folder has the tokenizer of sim, which HTTP has no way to send.
        result = check(server.http_url, f"--tokenizer={checkpoint('llama')}", *EVERYTHING)
    assert result.exit_code == 0, result.output
    assert "(protocol sglang-http)" in result.stdout
    assert marked(result, "skip") == NOT_IN_HTTP | EMBED


@pytest.mark.thorough
def test_an_embedding_model_passes():
    with serve(http_port=0, is_embedding=True) as server:
        result = check(server.http_url, "--only=embed")
    assert marked(result, "pass") == EMBED - {"embed/layouts-agree"}, result.output


def test_it_takes_a_key_and_a_certificate(tmp_path):
    authority, ours, trusted = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    authority.cert_pem.write_to_path(trusted)
    with serve("sim", http_port=0, api_key="k", tls_cert=str(ours), tls_key=str(ours)) as server:
        arguments = server.http_url, f"--only={STREAMED}"
        assert "certificate verify failed" in check(*arguments, "--api-key=k").output
        assert "(HTTP 401)" in check(*arguments, f"--tls-ca={trusted}").output
        result = check(*arguments, f"--tls-ca={trusted}", "--api-key=k")
    assert marked(result, "pass") == {STREAMED}, result.output


def test_a_server_out_of_reach_is_one_error(nobody):
    result = check(f"http://{nobody}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "ConnectionRefusedError" in result.output


@contextlib.contextmanager
def streaming(text, *, status=200, hangs=False):
    """Yields the URL of a server, below a path, that answers /generate with this text."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, "application/json", '{"is_generation": true, "context_length": 99}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(status, "text/event-stream", text)
            if hangs:
                self.rfile.read()

        def answer(self, status, kind, body):
            self.send_response(status if self.path.startswith("/below/") else 404)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/below"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("text", "status", "outcome", "words"),
    [
        (FRAME + DONE, 200, "passed", ""),
        (f": alive\n\n{FRAME}{DONE}".replace("\n", "\r\n"), 200, "passed", ""),
        (FRAME, 200, "failed", "the stream ended without [DONE]"),
        (FRAME * 2 + DONE, 200, "failed", "the messages"),
        ("data: {\n\n" + DONE, 200, "failed", "a well-formed message"),
        ("data: [1]\n\n" + DONE, 200, "failed", "the protocol's fields and types"),
        (FRAME.replace("[5]", "5") + DONE, 200, "failed", "the protocol's fields and types"),
        ('data: {"error": "no room"}\n\n' + DONE, 200, "failed", "no room"),
        ("Traceback", 500, "failed", "(HTTP 500) Traceback"),
        ("", 404, "skipped", "does not implement /generate"),
    ],
)
def test_a_stream_is_judged_as_it_came(text, status, outcome, words):
    with streaming(text, status=status) as url:
        result = run_one(STREAMED, url, protocol="sglang-http")
    assert result.outcome == outcome and words in result.message, result


def test_a_stream_that_stays_open_meets_the_deadline():
    with streaming(FRAME, hangs=True) as url:
        result = run_one(STREAMED, url, protocol="sglang-http", timeout_s=0.3)
    assert result.outcome == "failed" and "DEADLINE_EXCEEDED" in result.message
