import subprocess

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.front_end.access import read_access
from sglang_scheduler.proto.admin import admin_pb2, admin_pb2_grpc
from tests.support.servers import serve, spawn
from tests.support.upstream import completes, pb, request, rpc

KEY = "s3cret key"
BEARER = [("authorization", f"Bearer {KEY}")]


def status(channel, metadata=()):
    with channel:
        return (
            rpc.SglangSchedulerStub(channel)
            .HealthCheck.future(pb.HealthCheckRequest(), 30, metadata)
            .code()
        )


def secure(server, data, key=None, cert=None):
    credentials = grpc.ssl_channel_credentials(data["ca"], data.get(key), data.get(cert))
    return grpc.secure_channel(server.address, credentials)


def test_the_key_guards_all_but_standard_health_and_shows_nowhere(monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    flags = ("--model-path", "sim", "--enable-admin", "--log-level", "debug")
    with (
        spawn(*flags, stderr=subprocess.PIPE) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub, admin = rpc.SglangSchedulerStub(channel), admin_pb2_grpc.AdminStub(channel)
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        for wrong in ([], *([("authorization", v)] for v in (KEY, "Bearer ", f"Bearer {KEY}x"))):
            calls = [
                stub.Generate(request(), metadata=wrong),
                admin.Reset.future(admin_pb2.ResetRequest(), metadata=wrong),
                reflect(iter([b""]), metadata=wrong),
            ]
            assert {call.code() for call in calls} == {StatusCode.UNAUTHENTICATED}
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
        assert completes(stub.Generate(request(request_id=f"({KEY})"), metadata=BEARER))
        (call,) = admin.ReadJournal(admin_pb2.ReadJournalRequest(ended=1), metadata=BEARER).calls
        shown = [call.metadata, stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=BEARER)]
        server.terminate()
        shown += [server.facts, log := server.communicate()[1]]
    assert "(***)" in log and KEY not in str(shown)


def test_tls_and_mutual_tls(pem):
    paths, data = pem
    flags = {"tls_cert": paths["cert"], "tls_key": paths["key"]}
    with serve("sim", **flags) as server:
        assert status(secure(server, data)) is StatusCode.OK
        assert status(grpc.insecure_channel(server.address)) is StatusCode.UNAVAILABLE
    with serve("sim", tls_client_ca=paths["ca"], **flags) as server:
        assert status(secure(server, data, "key", "cert")) is StatusCode.OK
        assert status(secure(server, data)) is StatusCode.UNAVAILABLE
        assert status(secure(server, data, "other_key", "other_cert")) is StatusCode.UNAVAILABLE


@pytest.mark.parametrize(("key", "code"), [(KEY, StatusCode.OK), ("other", StatusCode.UNAVAILABLE)])
def test_the_bootstrap_port_has_the_same_protection(pem, key, code):
    paths, data = pem
    flags = {"tls_cert": paths["cert"], "tls_key": paths["key"], "tls_client_ca": paths["ca"]}
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve("sim", api_key=key, **prefill, **flags) as first,
        serve("sim", api_key=KEY, disaggregation_mode="decode", **flags) as second,
        secure(first, data, "key", "cert") as to_first,
        secure(second, data, "key", "cert") as to_second,
    ):
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.bootstrap_port}
        message, own = request(disaggregated_params=place), [("authorization", f"Bearer {key}")]
        waiting = rpc.SglangSchedulerStub(to_first).Generate(message, metadata=own)
        call = rpc.SglangSchedulerStub(to_second).Generate(message, metadata=BEARER)
        assert (completes(call) if code is StatusCode.OK else True) and call.code() is code
        waiting.cancel()


def test_bad_choices_are_named(pem):
    paths, _ = pem
    pair = {"tls_cert": paths["cert"], "tls_key": paths["key"]}
    for problem, flags in [
        ("needs --api-key", {"enable_admin": True, "host": "0.0.0.0"}),
        ("--api-key must be", {"api_key": ""}),
        ("--api-key must be", {"api_key": "é"}),
        ("needs both", {"tls_client_ca": paths["ca"]}),
        ("its own unencrypted", pair | {"tls_key": paths["other_key"]}),
        ("No such file", pair | {"tls_cert": "absent"}),
        ("holds no PEM certificate", pair | {"tls_client_ca": paths["key"]}),
    ]:
        with pytest.raises(StartupError, match=problem):
            read_access(ServerConfig(model_path="sim", **flags))
    assert read_access(ServerConfig(model_path="sim", enable_admin=True, host="::", api_key=KEY))
