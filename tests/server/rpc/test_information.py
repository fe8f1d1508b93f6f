import hashlib
import io
import json
import time
import zipfile
from datetime import datetime

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2

from tests.support.hub import SMOLLM
from tests.support.servers import engine_held, eventually, serve
from tests.support.upstream import common, completes, connect, pb, request

SERVICE = "sglang.grpc.scheduler.SglangScheduler"


@pytest.fixture(scope="module")
def smollm():
    flags = {"served_model_name": "small", "context_length": 512, "max_total_tokens": 330}
    with serve(SMOLLM, **flags) as server, connect(server.address) as stub:
        yield server, stub


@pytest.mark.interop
@pytest.mark.shows("GetModelInfo")
def test_model_info_holds_the_checkpoints_values(smollm):
    assert smollm[1].GetModelInfo(pb.GetModelInfoRequest()) == pb.GetModelInfoResponse(
        model_path=SMOLLM,
        tokenizer_path=SMOLLM,
        served_model_name="small",
        is_generation=True,
        weight_version="default",
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        vocab_size=49152,
        max_context_length=512,
        max_req_input_len=319,
        bos_token_id=1,
        eos_token_ids=[2],
        pad_token_id=2,
    )


@pytest.mark.interop
@pytest.mark.shows("GetServerInfo")
def test_server_info_holds_the_settings_and_the_extensions(smollm):
    server, stub = smollm
    before = time.time()
    list(stub.Generate(request(max_new_tokens=1)))
    info = stub.GetServerInfo(pb.GetServerInfoRequest())
    assert "sampling_seed" in list(info.scheduler_info["extensions"])
    assert info.scheduler_info["max_req_input_len"] == 319
    assert info.max_total_num_tokens == info.scheduler_info["max_total_num_tokens"] == 320
    assert f"{info.server_args['host']}:{info.server_args['port']:.0f}" == server.address
    assert (info.server_args["page_size"], info.server_args["context_length"]) == (16, 512)
    assert info.server_args["chunked_prefill_size"] == 512  # The flag was not given.
    assert (info.server_type, info.active_requests, info.is_paused) == ("grpc", 0, False)
    assert info.start_time.ToSeconds() <= before <= info.last_receive_timestamp
    assert info.uptime_seconds > 0


@pytest.mark.interop
@pytest.mark.shows("GetTokenizer")
def test_the_tokenizer_comes_as_a_flat_zip_with_its_checksum_last(smollm):
    server, stub = smollm
    pieces = list(stub.GetTokenizer(common.GetTokenizerRequest()))
    data = b"".join(piece.data for piece in pieces)
    assert {len(piece.data) for piece in pieces[:-1]} == {65536}
    checksums = [piece.sha256 for piece in pieces]
    assert checksums == [""] * (len(pieces) - 1) + [hashlib.sha256(data).hexdigest()]
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert {"tokenizer.json", "tokenizer_config.json", "config.json"} <= set(archive.namelist())
    assert "model.safetensors" not in archive.namelist()
    for name in archive.namelist():
        assert archive.read(name) == (server.deployment.tokenizer_folder / name).read_bytes()


@pytest.mark.interop
def test_tokenizer_path_replaces_the_models_tokenizer():
    with serve(tokenizer_path=SMOLLM) as server, connect(server.address) as stub:
        assert stub.GetModelInfo(pb.GetModelInfoRequest()).tokenizer_path == SMOLLM
        data = b"".join(piece.data for piece in stub.GetTokenizer(common.GetTokenizerRequest()))
    tokenizer = json.loads(zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json"))
    assert len(tokenizer["model"]["vocab"]) == 49152


@pytest.mark.shows("GetLoads")
def test_loads_follow_the_work():
    with serve(max_running_requests=2) as server, connect(server.address) as stub:
        call = stub.Generate(request(n=3, ignore_eos=True, stream=True))
        eventually(lambda: next(call).chunk.completion_tokens > 20)
        with engine_held(server):
            reply = stub.GetLoads(pb.GetLoadsRequest())
            assert stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1
    (load,) = reply.loads
    assert (load.num_running_reqs, load.num_waiting_reqs, load.num_total_reqs) == (2, 1, 3)
    assert load.num_used_tokens >= 2 * 32
    assert load.token_usage == load.num_used_tokens / load.max_total_num_tokens
    assert load.gen_throughput == reply.aggregate.avg_throughput > 0
    assert (reply.aggregate.total_reqs, reply.dp_rank_count, load.max_running_requests) == (3, 1, 2)
    # Two layers of two heads of 16 float32 values, for keys and for values.
    assert load.memory.kv_cache_gb * 2**30 == load.memory.token_capacity * 512
    assert datetime.fromisoformat(reply.timestamp).utcoffset().total_seconds() == 0


@pytest.mark.parametrize(
    ("include", "sections"),
    [
        ([], {"memory", "queues"}),
        (["all"], {"memory", "queues"}),
        (["core", "spec", "disagg"], set()),
        (["memory"], {"memory"}),
    ],
)
@pytest.mark.shows("include")
def test_loads_hold_the_sections_asked_for(stub, include, sections):
    (load,) = stub.GetLoads(pb.GetLoadsRequest(include=include)).loads
    assert {field.name for field, _ in load.ListFields() if field.message_type} == sections


@pytest.mark.shows("dp_rank")
def test_loads_filter_by_rank_and_refuse_unknown_sections(stub):
    counts = [len(stub.GetLoads(pb.GetLoadsRequest(dp_rank=rank)).loads) for rank in (0, 1)]
    assert counts == [1, 0]
    with pytest.raises(grpc.RpcError, match="include: 'disk' is not one of"):
        stub.GetLoads(pb.GetLoadsRequest(include=["disk"]))


def test_standard_health_knows_the_server_and_the_service(tiny):
    with grpc.insecure_channel(tiny.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for name in ("", SERVICE):
            reply = check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="other"))


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_shows_the_real_names(tiny, version):
    own_name = f"grpc.reflection.{version}.ServerReflection"
    with grpc.insecure_channel(tiny.address) as channel:
        reflect = channel.stream_stream(
            f"/{own_name}/ServerReflectionInfo",
            reflection_pb2.ServerReflectionRequest.SerializeToString,
            reflection_pb2.ServerReflectionResponse.FromString,
        )

        def ask(**question):
            return next(reflect(iter([reflection_pb2.ServerReflectionRequest(**question)])))

        names = [service.name for service in ask(list_services="").list_services_response.service]
        assert {SERVICE, own_name} <= set(names)
        for name in names:
            files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
            file = descriptor_pb2.FileDescriptorProto.FromString(files[0])
            assert f"{file.package}.{file.service[0].name}" == name


@pytest.mark.slow
def test_a_silent_call_survives_a_ping_every_ten_seconds():
    options = [("grpc.keepalive_time_ms", 10_000), ("grpc.http2.max_pings_without_data", 0)]
    with serve() as server, connect(server.address, options) as stub:
        with engine_held(server):
            call = stub.Generate(request(max_new_tokens=1))
            time.sleep(60)
        assert completes(call)
