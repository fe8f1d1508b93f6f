"""Keys, TLS, and web pages that try a loopback server."""

import socket
import ssl
import subprocess

import grpc
import pytest

from sglang_ref_server.config import PROTOCOLS, ServerConfig, StartupError
from sglang_ref_server.front_end.access import Access, read_access
from sglang_ref_server.front_end.ports import Ports
from sglang_ref_server.http.errors import Refusal
from sglang_ref_server.http.gate import Gate
from sglang_ref_server.http.route import Route
from sglang_ref_server.rpc import registry
from sglang_ref_server.testing import Server
from sglang_scheduler import SchedulerClient, ServerError
from tests.support.http import get, post, request
from tests.support.servers import eventually, serve

# A route of each audience: anyone, callers, operators and admins.
CALLS = [
    ("GET", "/health", None),
    ("GET", "/model_info", None),
    ("GET", "/flush_cache", None),
    ("POST", "/continue_generation", {}),
]


def statuses(server, key):
    return [request(server, *call, key=key).status for call in CALLS]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {None: [200, 200, 200, 403]}),
        (
            {"enable_admin": True, "api_key": "a"},
            {None: [200, 401, 401, 401], "aa": [200, 401, 401, 401], "a": [200] * 4},
        ),
        (
            {"enable_admin": True, "admin_api_key": "b"},
            {None: [200, 200, 401, 401], "é": [200, 200, 401, 401], "b": [200] * 4},
        ),
        (
            {"enable_admin": True, "api_key": "a", "admin_api_key": "b"},
            {None: [200, 401, 401, 401], "a": [200, 200, 401, 401], "b": [200] * 4},
        ),
        ({"admin_api_key": "b"}, {"b": [200, 200, 200, 403]}),
    ],
)
def test_each_key_opens_its_routes(flags, expected):
    with serve("sim", http_port=0, **flags) as server:
        assert {key: statuses(server, key) for key in expected} == expected
        refusal = post(server, "/continue_generation", {}).json()
    assert refusal == {
        "error": "Unauthorized"
        if flags
        else "/continue_generation is served only with --enable-admin"
    }


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:coroutine '_MessageReceiver")  # It is gRPC's own.
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_admin_key_guards_the_same_operations_over_grpc(protocol):
    def is_refused(path, key):
        # No method takes this message, so none has an effect.
        call = channel.stream_stream(path)(iter([b"\xff"]), metadata=[("authorization", key)])
        return call.code() is grpc.StatusCode.UNAUTHENTICATED

    flags = {"protocol": protocol, "enable_admin": True, "admin_api_key": "b"}
    with serve("sim", **flags) as server, grpc.insecure_channel(server.address) as channel:
        services = registry.PROTOCOLS[protocol].services(server.worker, Ports(0, None))
        paths = {f"/{each.name}/{name}": name for each in services for name in each.methods}
        assert not any(is_refused(path, "Bearer b") for path in paths)
        still_open = {path for path in paths if not is_refused(path, "Bearer a")}
    computes = ("Generate", "Embed", "OpenAiScore", "Detokenize", "OpenSession", "CloseSession")
    reports = ("Get", "List", "Is", "Health", "Subscribe")
    assert still_open == {
        path
        for path, name in paths.items()
        if name.startswith(computes + reports) and ".admin." not in path and "Corpora" not in path
    }


@pytest.mark.thorough
@pytest.mark.parametrize("protocol", [*PROTOCOLS, "http"])
def test_a_caller_without_the_admin_key_frees_its_work_by_leaving(protocol):
    flags = {} if protocol == "http" else {"protocol": protocol}
    with (
        serve("sim", http_port=0, enable_admin=True, admin_api_key="b", **flags) as server,
        SchedulerClient(server.http_url if protocol == "http" else server.address) as client,
    ):
        post(server, "/slow_down", {"forward_sleep_time": 0.05}, key="b").ok()
        with client.stream([5, 6], max_new_tokens=9999, ignore_eos=True, n=2):
            eventually(lambda: server.worker.engine.load.running)
            with pytest.raises(ServerError) as caught:
                client.abort("other")
            assert caught.value.code.name == "UNAUTHENTICATED"
        eventually(lambda: not server.worker.engine.open_requests)


@pytest.mark.thorough
def test_the_keys_show_nowhere():
    keys = {"api_key": "first-key", "admin_api_key": "first-key-too"}
    with Server(http_port=0, log_level="debug", **keys) as server:
        body = {"input_ids": [5], "rid": "(first-key-too)"}
        post(server, "/generate", body, key=keys["api_key"], headers={"Cookie": "first-key"}).ok()
        shown = [
            get(server, "/server_info", key=keys["api_key"]).ok(),
            server.client().server_info(),
            server.journal[0].metadata,
            subprocess.check_output(["ps", "-ww", "-o", "args", "-p", str(server.pid)]),
        ]
    assert "(***)" in server.log and "first-key" not in f"{shown}{server.log}"


def test_either_key_lets_the_admin_routes_leave_the_machine():
    flags = {"model_path": "sim", "host": "0.0.0.0", "enable_admin": True}
    assert read_access(ServerConfig(**flags, admin_api_key="b")).admin_api_key == "b"
    with pytest.raises(StartupError, match="--admin-api-key must be printable"):
        read_access(ServerConfig(**flags, admin_api_key=""))


def test_tls_and_client_certificates(pem, tmp_path):
    paths, data = pem

    def context(prefix=None):
        made = ssl.create_default_context(cadata=data["ca"].decode())
        if prefix is not None:
            (both := tmp_path / "both").write_bytes(data[f"{prefix}cert"] + data[f"{prefix}key"])
            made.load_cert_chain(both)
        return made

    flags = {"http_port": 0, "tls_cert": paths["cert"], "tls_key": paths["key"]}
    with serve("sim", **flags) as server:
        assert get(server, "/health", tls=context()).status == 200
        with pytest.raises(ConnectionError):
            get(server.http_url.replace("https", "http"), "/health")
    with serve("sim", **flags, tls_client_ca=paths["ca"]) as server:
        assert get(server, "/health", tls=context("")).status == 200
        for stranger in (context(), context("other_")):
            with pytest.raises(OSError):
                get(server, "/health", tls=stranger)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("Host", host) for host in ("a.test", "127.0.0.1.a.test:80", "localhost:80@a.test", "")),
        *(("Origin", page) for page in ("https://a.test", "null", "http://localhost:3000", "")),
        *(("Sec-Fetch-Site", site) for site in ("cross-site", "same-site")),
    ],
)
def test_a_web_page_is_refused(sim, name, value):
    for method in ("GET", "OPTIONS"):
        reply = request(sim, method, "/flush_cache", headers={name: value})
        assert (reply.status, reply.message.partition(":")[0]) == (403, name)
        assert not [header for header in reply.headers if header.startswith("Access-Control")]


def test_local_programs_and_the_address_bar_are_served(sim):
    for headers in (
        *({"Host": host} for host in ("LOCALHOST", "localhost:1", "[::1]:80", "[::1]")),
        {"Origin": sim.http_url},
        {"Sec-Fetch-Site": "none"},
    ):
        assert get(sim, "/health", headers=headers).status == 200


@pytest.mark.parametrize("host", ["127.0.0.2", "localhost"])
def test_every_loopback_address_is_guarded(host):
    with serve("sim", http_port=0, host=host) as server:
        assert get(server, "/health").status == 200
        assert get(server, "/health", headers={"Host": "a.test"}).status == 403


@pytest.mark.parametrize("loopback", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_a_server_for_other_machines_refuses_only_pages_that_come_by_loopback(loopback):
    route, keys = Route("/health", None, ("GET",)), Access(None, None, None)
    gate = Gate([route], keys, has_admin=False, host="0.0.0.0", is_local=False)
    assert gate.admit("GET", "/health", {"Host": "a.test"}, loopback) == (route, {})
    for page in (
        {"Host": "0.0.0.0:1", "Origin": "http://a.test"},
        {"Host": "a.test", "Origin": "http://a.test"},
        {"Host": "localhost", "Sec-Fetch-Site": "cross-site"},
    ):
        assert gate.admit("GET", "/health", page, "192.0.2.1") == (route, {})
        with pytest.raises(Refusal, match="403"):
            gate.admit("GET", "/health", page, loopback)


def test_a_port_that_is_busy_or_wanted_twice_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(StartupError, match=f"cannot listen on 127.0.0.1:{port}: Address"):
            serve("sim", http_port=port).__enter__()
    for flag, flags in {
        "--port and --http-port": {"port": port},
        "--http-port and --metrics-port": {"metrics_port": port, "enable_metrics": True},
    }.items():
        with pytest.raises(StartupError, match=f"{flag} both need port {port}"):
            serve("sim", http_port=port, **flags).__enter__()
