"""Finding a server's protocol, and refusing what that protocol cannot carry."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc import StatusCode

from sglang_scheduler import ContextLengthError, ServerError, UnsupportedError
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.fake_scheduler import A, complete, sample, status

SGLANG, VLLM = "sglang.grpc.scheduler.SglangScheduler", "vllm.grpc.engine.VllmEngine"
SGLANG_NATIVE = "sglang.api.v1.SglangService"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
OLD = ["sglang-0.5.6", "sglang-0.5.3rc2"]


def field(number, data):
    length = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
    return bytes([number << 3 | 2, *length]) + data


@contextlib.contextmanager
def answering(service, method, handler):
    handlers = [grpc.method_handlers_generic_handler(service, {method: handler})]
    server = grpc.server(ThreadPoolExecutor(2), handlers=handlers)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(None).wait()


def reflecting(service, fields):
    """Serves a schema that has only these fields, each given as "Message.name=number"."""
    file = FileDescriptorProto(package=SGLANG.rpartition(".")[0])
    for each in fields.split():
        message, name, number = each.replace("=", ".").split(".")
        file.message_type.add(name=message).field.add(name=name, number=int(number))
    listing = field(6, field(1, field(1, service.encode())))
    schema = field(4, field(1, file.SerializeToString()))

    def reflect(requests, _):
        return (listing if request[0] >> 3 == 7 else schema for request in requests)

    handler = grpc.stream_stream_rpc_method_handler(reflect)
    return answering(REFLECTION, "ServerReflectionInfo", handler)


STRUCT, TENSOR = "MultimodalInputs.processed_features=4", "MultimodalInputs.pixel_values=4"
NESTED, FLAT = "EmbedResponse.complete=2", "EmbedResponse.embedding=5"


@pytest.mark.parametrize(
    ("service", "fields", "name"),
    [
        (SGLANG, f"SamplingParams.lora_path=17 {STRUCT} {NESTED}", "sglang-0.5.3rc2"),
        (SGLANG, f"SamplingParams.n=17 {STRUCT} {NESTED}", "sglang-0.5.6"),
        (SGLANG, f"GenerateResponse.error=4 {TENSOR} {NESTED}", "sglang-smg"),
        (SGLANG, f"{TENSOR} {FLAT}", "sglang-smg"),
        (SGLANG, f"{TENSOR} {NESTED} {FLAT}", "sglang"),
        (VLLM, f"{TENSOR} {FLAT}", "vllm"),
        (SGLANG_NATIVE, "", "sglang-api-v1"),
        ("vllm.Inference", "", "vllm-native"),
    ],
)
def test_reflection_tells_the_revision(connect, service, fields, name):
    with reflecting(service, fields) as address:
        client = connect(address)
        assert client.protocol() == name
    assert client.protocol() == name  # The server has gone, so it was remembered.


def test_the_first_revision_is_known_by_its_chunks(connect):
    fields = f"GenerateStreamChunk.token_id=1 SamplingParams.n=17 {STRUCT} {NESTED}"
    with reflecting(SGLANG, fields) as address:
        assert connect(address).protocol() == "sglang-0.5.3rc0"


@pytest.mark.parametrize(
    ("info", "name"),
    [
        ({}, "sglang-0.5.6"),
        ({"max_total_num_tokens": 9}, "sglang-smg"),
        ({"max_total_num_tokens": 9, "scheduler_info": {"extensions": ["priority"]}}, "sglang"),
    ],
)
def test_probes_only_read(server, client, info, name):
    server.scripts = {"GetModelInfo": [b""], "HealthCheck": [b""], "Abort": [b""]}
    reply = pb.GetServerInfoResponse(max_total_num_tokens=info.get("max_total_num_tokens"))
    reply.scheduler_info.update(info.get("scheduler_info", {}))
    server.scripts["GetServerInfo"] = [reply]
    assert client.protocol() == client.protocol() == name
    assert [method for method, _ in server.calls] == ["GetModelInfo", "GetServerInfo"]


def test_a_probe_finds_vllm(connect):
    handler = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    with answering(VLLM, "GetModelInfo", handler) as address:
        assert connect(address).protocol() == "vllm"


@pytest.mark.parametrize(
    ("service", "name"),
    [(SGLANG_NATIVE, "sglang-api-v1"), ("vllm.Control", "vllm-native")],
)
def test_a_probe_finds_a_native_service(connect, service, name):
    handler = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    with answering(service, "GetModelInfo", handler) as address:
        assert connect(address).protocol() == name


@pytest.mark.parametrize(
    ("code", "name"),
    [(StatusCode.INVALID_ARGUMENT, "vllm-native"), (StatusCode.INTERNAL, "sglang")],
)
def test_vllms_front_end_is_found_without_its_control_service(connect, code, name):
    handler = grpc.unary_stream_rpc_method_handler(lambda _, context: context.abort(code, "no"))
    with answering("vllm.Inference", "GenerateStream", handler) as address:
        assert connect(address).protocol() == name


@pytest.mark.parametrize("call", [lambda c: c.generate([A]), lambda c: c.health()])
def test_a_server_that_answers_nothing_is_told_what_was_tried(connect, call):
    with answering("other.Service", "Call", grpc.unary_unary_rpc_method_handler(print)) as address:
        with pytest.raises(ServerError, match=r"UNIMPLEMENTED.*only assumed") as failure:
            call(connect(address))
        with pytest.raises(ServerError, match="UNIMPLEMENTED") as stated:
            call(connect(address, protocol="sglang"))
    tried = ("reflection", SGLANG, VLLM, SGLANG_NATIVE, "vllm.Control", "vllm.Inference")
    assert all(name in str(failure.value) for name in tried)
    assert "assumed" not in str(stated.value)


@pytest.mark.parametrize("protocol", ["sglang", "sglang-smg"])
def test_a_wordless_unimplemented_names_the_call(server, connect, protocol):
    server.play(status(StatusCode.UNIMPLEMENTED, ""))
    with pytest.raises(ServerError, match=f"lacks /{SGLANG}/Generate, .* {protocol}") as failure:
        connect(protocol=protocol).generate([A])
    assert failure.value.message == ""


def test_a_mock_with_only_generate_gets_the_superset(server, client):
    server.play(*sample([A]))
    assert client.generate([A]).completions[0].token_ids == [A]
    assert client.protocol() == "sglang"


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.UNAUTHENTICATED])
def test_a_failed_detection_is_not_remembered(server, connect, code):
    client = connect(max_retries=0)
    server.scripts = {"GetModelInfo": [status(code)], "GetServerInfo": [b""]}
    with pytest.raises(ServerError, match=code.name):
        client.protocol()
    server.scripts["GetModelInfo"] = [b""]
    assert client.protocol() == "sglang-0.5.6"


def test_a_stated_protocol_is_taken_on_trust(server, connect):
    server.scripts["GetModelInfo"] = [b""]
    assert connect(protocol="vllm").protocol() == "vllm" and not server.calls
    with pytest.raises(ValueError, match="protocol must be None or one of sglang, "):
        connect(protocol="tgi")


@pytest.mark.parametrize(
    ("protocol", "option"),
    [
        ("sglang-smg", {"seed": 0}),
        ("sglang-smg", {"hidden_states": True}),
        ("sglang-smg", {"request_fields": {"data_parallel_rank": 1}}),
        ("sglang-0.5.6", {"repetition_penalty": 1.5}),
        ("sglang-0.5.6", {"images": [b"x"]}),
        ("sglang-0.5.3rc2", {"token_ids_logprob": [1]}),
        ("vllm", {"lora_id": "a"}),
        ("vllm", {"priority": -1}),
        ("vllm", {"temperature": 0.001}),
        ("vllm", {"top_logprobs": 21}),
    ],
)
def test_an_option_that_would_be_lost_is_refused(connect, protocol, option):
    with pytest.raises(UnsupportedError, match=f"{protocol} cannot honour {next(iter(option))}"):
        connect(protocol=protocol).generate([A], **option)


@pytest.mark.parametrize("protocol", OLD)
def test_a_bare_abort_is_no_success(server, connect, protocol):
    server.play(complete([], "abort"))
    with pytest.raises(ServerError, match=f"ABORTED.*{protocol}"):
        connect(protocol=protocol).generate([A])


@pytest.mark.parametrize(
    "message",
    [
        "The decoder prompt (length 20) is longer than the maximum model length of 16.",
        "This model's maximum context length is 16 tokens. However, your request has 20 input "
        "tokens.",
    ],
)
def test_vllms_wordings_of_an_overlong_prompt(server, client, message):
    server.play(status(StatusCode.INVALID_ARGUMENT, message))
    with pytest.raises(ContextLengthError) as failure:
        client.generate([A])
    assert (failure.value.prompt_tokens, failure.value.limit) == (20, 15)


def test_importing_the_client_loads_no_engines_stubs():
    code = "import sys; from sglang_scheduler import SchedulerClient; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    stubs = ("scheduler_pb2", "engine_pb2", "api_v1_pb2", "native_pb2")
    assert not [name for name in loaded if name.endswith(stubs)]
