"""The options that every command shares, and how a failure reads."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme


@pytest.mark.parametrize("command", ["info", "generate", "chat", "embed", "bench", "batch"])
def test_an_unreachable_server_is_one_line_that_says_what_to_start(run, command, tmp_path):
    more = ["-", "--output", tmp_path / "out"] if command == "batch" else []
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unheard.getsockname()[1]}"
        result = run(command, *more, "--target", target, input='{"prompt": "Hi"}\n', status=1)
    (line,) = result.stderr.splitlines()
    assert target in line
    assert "sglang-ref-server --model-path" in line


def test_a_bad_option_is_one_line(run):
    (line,) = run("generate", "Hi", "--top-p", 1.5, status=1).stderr.splitlines()
    assert "top_p" in line
    assert "KEY=VALUE" in run("info", "--metadata", "token", status=2).stderr


def test_a_stated_vocabulary_is_checked(run):
    assert "vocabulary has 1 tokens" in run("generate", "Hi", "--vocab-size", 1, status=1).stderr
    assert "no --vocab-size" in run("check", "--vocab-size", 1, status=2).stderr


class Relay(grpc.GenericRpcHandler):
    """Passes unary calls on, and keeps their metadata."""

    def __init__(self, channel):
        self.channel, self.seen = channel, []

    def service(self, call):
        self.seen.append(dict(call.invocation_metadata))
        onward = self.channel.unary_unary(call.method)
        return grpc.unary_unary_rpc_method_handler(lambda request, _: onward(request))


def test_mutual_tls_and_metadata(run, tiny, tmp_path):
    authority = trustme.CA()
    theirs, ours = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    flags = []
    pems = {"ca": authority.cert_pem, "cert": ours.cert_chain_pems[0], "key": ours.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
        flags += [f"--tls-{name}", tmp_path / name]
    identity = (theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes())
    credentials = grpc.ssl_server_credentials([identity], authority.cert_pem.bytes(), True)
    with grpc.insecure_channel(tiny.address) as channel:
        relay = Relay(channel)
        server = grpc.server(ThreadPoolExecutor(2), handlers=[relay])
        target = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
        server.start()
        try:
            run("info", "--target", target, *flags, "--metadata", "Authorization=Bearer a=b")
        finally:
            server.stop(None).wait()
    assert {each["authorization"] for each in relay.seen} == {"Bearer a=b"}
