"""Facts about the schemas that this project defines, under their real names."""

from importlib import resources

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorSet

SCHEMAS = ("admin", "handoff", "sglang")


def descriptors(schema):
    path = resources.files(f"sglang_scheduler.proto.{schema}") / "descriptors.binpb"
    return FileDescriptorSet.FromString(path.read_bytes())


def facts():
    for schema in SCHEMAS:
        yield from of_descriptors(descriptors(schema))


def of_descriptors(found):
    for file in (file for file in found.file if file.package != "google.protobuf"):
        yield from _of_types(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + method.input_type[1:]
                gives = "stream " * method.server_streaming + method.output_type[1:]
                yield f"{file.package}.{service.name}/{method.name} rpc ({takes}) returns ({gives})"


def _of_types(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{each.name} = {each.number}" for each in enum.value)
    for message in messages:
        path = f"{scope}.{message.name}"
        yield f"{path} message"
        for field in message.field:
            kind = field.type_name[1:] or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            yield f"{path}.{field.name} = {field.number} {_presence(message, field)}{kind}"
        yield from _of_types(path, message.nested_type, message.enum_type)


def _presence(message, field):
    if field.proto3_optional:
        return "optional "
    if field.HasField("oneof_index"):
        return f"in oneof {message.oneof_decl[field.oneof_index].name} "
    return "repeated " * (field.label == Field.LABEL_REPEATED)
