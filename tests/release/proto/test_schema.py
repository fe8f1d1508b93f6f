"""Our schema against upstream's, and the comments that it promises."""

import re
from collections.abc import Iterable
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import pytest
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)
from smg_grpc_proto.generated import common_pb2 as upstream_common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as upstream_scheduler
from smg_grpc_proto.generated import vllm_engine_pb2 as upstream_vllm

from tests.support.paths import ROOT

PROTO = ROOT / "proto"
SCHEMAS = sorted(
    path.parent.name for path in ROOT.glob("python/client/sglang_scheduler/proto/*/*.binpb")
)

# What sglang 0.5.6 had and upstream has since dropped.
RESTORED = {
    "GenerateResponse.error = 4: GenerateError in response",
    "GenerateError",
    "GenerateError.message = 1: string",
    "GenerateError.http_status_code = 2: string",
    "GenerateError.details = 3: string",
    "EmbedRequest.log_metrics = 6: bool",
    "EmbedResponse.request_id = 1: string",
    "EmbedResponse.complete = 2: EmbedComplete in response",
    "EmbedResponse.error = 3: EmbedError in response",
    "EmbedComplete",
    "EmbedComplete.embedding = 1: repeated float",
    "EmbedComplete.prompt_tokens = 2: int32",
    "EmbedComplete.cached_tokens = 3: int32",
    "EmbedComplete.embedding_dim = 4: int32",
    "EmbedComplete.batch_embeddings = 5: repeated Embedding",
    "EmbedError",
    "EmbedError.message = 1: string",
    "EmbedError.code = 2: string",
    "EmbedError.details = 3: string",
    "Embedding",
    "Embedding.values = 1: repeated float",
    "Embedding.index = 2: int32",
}
# Only a request that uses the extension `routed_experts_start_len` gets this field.
OWN = {
    "GenerateComplete.routed_experts = 1000: RoutedExperts",
    "RoutedExperts",
    "RoutedExperts.ids = 1: bytes",
    "RoutedExperts.layers = 2: uint32",
    "RoutedExperts.top_k = 3: uint32",
}


def field_type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    name = field.type_name or FieldDescriptorProto.Type.Name(field.type)[len("TYPE_") :].lower()
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name} in {message.oneof_decl[field.oneof_index].name}"
    return name


def message_facts(scope: str, messages: Iterable[DescriptorProto]) -> Iterable[str]:
    for message in messages:
        name = f"{scope}.{message.name}"
        yield name
        yield from message_facts(name, message.nested_type)
        for field in message.field:
            yield f"{name}.{field.name} = {field.number}: {field_type(field, message)}"


def facts(schema: Iterable[FileDescriptorProto]) -> set[str]:
    """One line for each thing that the wire or generated code depends on."""
    found: list[str] = []
    for file in schema:
        scope = f".{file.package}"
        found += message_facts(scope, file.message_type)
        for enum in file.enum_type:
            found += (f"{scope}.{enum.name}.{item.name} = {item.number}" for item in enum.value)
        for service in file.service:
            found += (
                f"{scope}.{service.name}/{rpc.name}: {rpc.input_type} -> {rpc.output_type}, "
                f"streams {rpc.client_streaming} {rpc.server_streaming}"
                for rpc in service.method
            )
    return set(found)


def loaded(*descriptors: FileDescriptor) -> list[FileDescriptorProto]:
    return [FileDescriptorProto.FromString(file.serialized_pb) for file in descriptors]


def served(schema: str) -> list[FileDescriptorProto]:
    """The set that reflection serves, without the well-known types."""
    data = (files(f"sglang_scheduler.proto.{schema}") / "descriptors.binpb").read_bytes()
    described = FileDescriptorSet.FromString(data).file
    return [file for file in described if not file.name.startswith("google/")]


def test_the_schema_is_upstreams_plus_the_restored_fields_and_our_own():
    ours = facts(served("sglang"))
    upstream = facts(loaded(upstream_common.DESCRIPTOR, upstream_scheduler.DESCRIPTOR))
    assert upstream - ours == set()
    added = {fact.replace(".sglang.grpc.scheduler.", "") for fact in ours - upstream}
    assert added == RESTORED | OWN


@pytest.mark.parametrize(
    ("schema", "upstream"), [("sglang_smg", upstream_scheduler), ("vllm", upstream_vllm)]
)
def test_the_untouched_schemas_are_upstreams(schema, upstream):
    ours, theirs = served(schema), loaded(upstream_common.DESCRIPTOR, upstream.DESCRIPTOR)
    assert facts(ours) == facts(theirs)
    assert [(file.name, file.syntax) for file in ours] == [(f.name, f.syntax) for f in theirs]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_the_stubs_differ_from_the_schema_only_by_their_prefix(schema):
    ours = served(schema)
    package, prefix = f"sglang_scheduler.proto.{schema}", f".schedsdk.{schema}"
    modules = [import_module(f"{package}.{Path(file.name).stem}_pb2") for file in ours]
    stubs = facts(loaded(*(module.DESCRIPTOR for module in modules)))
    assert all(fact.startswith(f"{prefix}.") for fact in stubs)
    assert {fact.replace(prefix, "") for fact in stubs} == facts(ours)


@pytest.mark.parametrize("schema", ["sglang_api_v1", "vllm_native"])
def test_every_rpc_of_a_native_service_has_a_comment(schema):
    lines = (PROTO / f"{schema}.proto").read_text(encoding="utf-8").splitlines()
    rpcs = [number for number, line in enumerate(lines) if line.startswith("  rpc ")]
    assert len(rpcs) == sum(len(service.method) for service in served(schema)[-1].service)
    assert [lines[n] for n in rpcs if not lines[n - 1].startswith("  // ")] == []


@pytest.mark.parametrize("schema", ["sglang", "vllm", "handoff", "admin"])
def test_every_declaration_has_a_comment(schema):
    member = re.compile(r"\s*(?!//).*\b\w+ = \d+;")
    block = re.compile(r"\s*(message|enum|service|rpc|oneof) ")
    for file in served(schema):
        lines = (PROTO / file.name).read_text(encoding="utf-8").splitlines()
        members = [number for number, line in enumerate(lines) if member.match(line)]
        blocks = [number for number, line in enumerate(lines) if block.match(line)]
        # The count shows that the pattern misses nothing.
        assert len(members) == sum(len(message.field) for message in file.message_type) + sum(
            len(enum.value) for enum in file.enum_type
        )
        bare = [lines[n] for n in members + blocks if not re.match(r"\s*// \S", lines[n - 1])]
        assert bare == []
