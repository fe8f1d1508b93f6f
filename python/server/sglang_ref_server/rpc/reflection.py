"""Server reflection, as `v1` and `v1alpha`. The two differ only in their names."""

import functools
from collections.abc import Sequence
from importlib import resources
from types import ModuleType
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

SERVICES = (reflection.SERVICE_NAME, reflection.SERVICE_NAME.replace("v1alpha", "v1"))


def servicer(names: Sequence[str], stubs: Sequence[ModuleType], *, with_v1: bool) -> Any:
    """List the services with these names, and show the schemas of these packages of stubs."""
    own = SERVICES if with_v1 else SERVICES[:1]
    return reflection.aio.ReflectionServicer([*names, *own], _real_names(*stubs))


def add_to(
    server: grpc.aio.Server, names: Sequence[str], stubs: Sequence[ModuleType], *, with_v1: bool
) -> None:
    own = SERVICES if with_v1 else SERVICES[:1]
    method = grpc.stream_stream_rpc_method_handler(
        servicer(names, stubs, with_v1=with_v1).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": method}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, methods) for name in own]
    )


@functools.cache
def _real_names(*packages: ModuleType) -> descriptor_pool.DescriptorPool:
    """Build a separate pool, because our stubs register the messages under prefixed names."""
    pool = descriptor_pool.DescriptorPool()
    for package in packages:
        descriptors = (resources.files(package) / "descriptors.binpb").read_bytes()
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
    for module in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(_schema_of_v1())
    return pool


def _schema_of_v1() -> descriptor_pb2.FileDescriptorProto:
    """Rename the schema of `v1alpha`, which is the only one that grpcio-reflection has."""
    file = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    file.name, file.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    file.ClearField("options")
    for field in (field for message in file.message_type for field in message.field):
        if field.type_name:
            field.type_name = field.type_name.replace("v1alpha", "v1")
    for method in file.service[0].method:
        method.input_type = method.input_type.replace("v1alpha", "v1")
        method.output_type = method.output_type.replace("v1alpha", "v1")
    return file
