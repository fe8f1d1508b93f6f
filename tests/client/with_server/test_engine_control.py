"""`AdminClient` on the engines' own calls, for a server that lacks our admin service."""

import asyncio
import contextlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from sglang_ref_server.rpc import admin as own_service
from sglang_scheduler import (
    AdminClient,
    AsyncAdminClient,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from tests.support.blocking import Blocking
from tests.support.servers import eventually, serve

TENSORS = {"a": np.ones((2, 3), np.float32)}
SGLANG = pytest.mark.parametrize("server", ["sglang-http", "sglang-api-v1"], indirect=True)
VLLM = pytest.mark.parametrize("server", ["vllm-native"], indirect=True)


@pytest.fixture(scope="module", params=["sglang-http", "sglang-api-v1", "vllm-native"])
def server(request):
    is_http = request.param == "sglang-http"
    flags = {"http_port": 0} if is_http else {"protocol": request.param}
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(own_service, "services", lambda *_: [])
            server = stack.enter_context(serve("sim", enable_admin=True, **flags))
        server.target = server.http_url if is_http else server.address
        yield server


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.ExitStack() as stack:

        def connect(target, **options):
            if request.param == "blocking":
                return stack.enter_context(AdminClient(target, **options))
            return stack.enter_context(Blocking(AsyncAdminClient(target, **options), loop))

        yield connect


@pytest.fixture
def admin(server, connect):
    return connect(server.target)


def suspensions(server):
    return {each.name for each in server.worker.engine.load.suspensions}


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_only_an_aborting_pause_ends_a_request(server, admin, mode):
    admin.pause("in_place")
    with SchedulerClient(server.address) as client, client.stream([5], max_new_tokens=2) as stream:
        eventually(lambda: server.worker.engine.load.waiting == 1)
        assert admin.set_weight_version(mode) == mode
        admin.pause(mode)
        eventually(lambda: server.worker.engine.load.weight_version == mode)
        admin.resume()
        assert (stream.result().completions[0].finish_reason == "abort") == (mode == "abort")


def test_memory_is_resumed_one_part_after_the_other(server, admin):
    admin.release_memory()
    eventually(lambda: suspensions(server) >= {"WEIGHTS_RELEASED", "KV_RELEASED"})
    admin.resume_memory(kv_cache=False)
    eventually(lambda: suspensions(server) - {"PAUSED"} == {"KV_RELEASED"})
    admin.resume_memory(weights=False)
    eventually(lambda: not suspensions(server))


def test_our_own_calls_are_refused_by_name(admin):
    for name, call in {
        "GetState": admin.state,
        "SetScript": admin.script,
        "GetWeight": lambda: admin.get_weight("a"),
        "UpdateWeights": lambda: admin.update_weights(TENSORS),
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            call()


@VLLM
def test_what_vllm_cannot_do_is_refused_by_name(admin):
    for name, arguments in {
        "abort_all": [],
        "update_weights_from_folder": ["a"],
        "init_weights_group": ["127.0.0.1", 1],
        "update_weights_from_group": [TENSORS],
        "destroy_weights_group": [],
    }.items():
        with pytest.raises(UnsupportedError, match=name):
            getattr(admin, name)(*arguments)
    with pytest.raises(UnsupportedError, match="weights=False"):
        admin.release_memory(weights=False)


@SGLANG
def test_what_sglang_cannot_do_is_refused_before_the_trainer_joins(admin):
    with pytest.raises(UnsupportedError, match="group_name"):
        admin.init_weights_group("127.0.0.1", 1, join=pytest.fail)
    with pytest.raises(UnsupportedError, match="group_timeout_s"):
        admin.init_weights_group(
            "127.0.0.1", 1, join=pytest.fail, group_name="g", group_timeout_s=1
        )
    with pytest.raises(ServerError, match="backend: 'mpi'"):
        admin.init_weights_group("127.0.0.1", 1, group_name="g", backend="mpi")


@SGLANG
@pytest.mark.parametrize("was_left_open", [False, True])
def test_a_failed_update_raises_and_is_closed(server, admin, was_left_open):
    server.worker.weights.is_series_open = was_left_open
    with pytest.raises(ServerError, match="sim has no tensors"):
        admin.update_weights_from_group(TENSORS, group_name="g", version="v")
    assert not server.worker.weights.is_series_open


@pytest.fixture
def old_sglang():
    """An HTTP server that wants a key, and lacks begin and end as SGLang 0.5.9 does."""
    bodies = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.headers["Authorization"] != "Bearer key":
                status, reply = 401, {"error": "Unauthorized"}
            elif self.path.endswith("_weight_update"):
                status, reply = 404, {"detail": "Not Found"}
            else:
                status, reply, bodies[self.path] = 200, {"success": True, "message": ""}, body
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def test_a_server_without_begin_and_end_takes_an_update(old_sglang, connect):
    url, bodies = old_sglang
    admin, sent = connect(url, api_key="key"), []
    version = admin.update_weights_from_group(
        TENSORS, broadcast=sent.append, group_name="g", version="v"
    )
    specs = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2, 3]]}
    assert version == "v" and len(sent) == 1
    assert bodies == {
        "/update_weights_from_distributed": {**specs, "weight_version": "v", "group_name": "g"}
    }


def test_a_wrong_key_shows_before_the_trainer_joins(old_sglang, connect):
    admin = connect(old_sglang[0], api_key="other")
    with pytest.raises(ServerError) as raised:
        admin.init_weights_group("127.0.0.1", 1, join=pytest.fail, group_name="g")
    assert raised.value.code is StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("protocol", ["sglang", "sglang-api-v1", "vllm-native"])
def test_a_server_without_the_flag_is_unsupported_on_every_protocol(protocol):
    with serve("sim", protocol=protocol, http_port=0) as server:
        for target in (server.address, server.http_url):
            with (
                AdminClient(target) as admin,
                pytest.raises(UnsupportedError, match="enable-admin"),
            ):
                admin.pause("abort")


@pytest.mark.parametrize(
    ("call", "arguments"),
    [("abort_all", ()), ("resume", ()), ("set_weight_version", ("v",))],
)
def test_our_own_service_gets_the_call_and_no_probe(connect, call, arguments):
    """GetState waits for the engine's step, which would hold up the call."""
    paths = []

    class Recorder(grpc.GenericRpcHandler):
        def service(self, details):
            paths.append(details.method)
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Recorder()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        getattr(connect(f"127.0.0.1:{port}"), call)(*arguments)
    finally:
        server.stop(0)
    assert [path.rpartition("/")[2] for path in paths] == [call.title().replace("_", "")]
