"""Rewrites a descriptor set so that its stubs can live beside other copies of the same protos.

Usage: relocate.py NAME SOURCE_SET OUTPUT_FOLDER

Protobuf runtimes refuse a second file with the same path or full names, yet only a method's path
reaches the wire. So compile.sh generates from these sets, which are written to OUTPUT_FOLDER:

    messages.binpb     files moved and packages prefixed; nothing can clash with them
    services.binpb     files moved only, so that method paths stay real
    descriptors.binpb  real paths and names, without comments; served by reflection

The moved files' paths are printed, one a line.
"""

import copy
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet


def own_files(schema: FileDescriptorSet) -> list[FileDescriptorProto]:
    """Lists every file but the well-known types, which the whole process shares."""
    return [file for file in schema.file if not file.name.startswith("google/protobuf/")]


def move_files(schema: FileDescriptorSet, folder: str) -> FileDescriptorSet:
    """Puts the files in `folder`, from which the generators derive Python's import paths."""
    schema = copy.deepcopy(schema)
    moved = {file.name: f"{folder}/{PurePosixPath(file.name).name}" for file in own_files(schema)}
    for file in own_files(schema):
        file.name = moved[file.name]
        file.dependency[:] = [moved.get(path, path) for path in file.dependency]
    return schema


def prefix_packages(schema: FileDescriptorSet, prefix: str) -> FileDescriptorSet:
    """Nests the packages under `prefix`, and makes every type reference follow."""

    def renamed(type_name: str) -> str:
        return type_name if type_name.startswith(".google.protobuf.") else f".{prefix}{type_name}"

    def rename_fields(messages: Iterable[DescriptorProto]) -> None:
        for message in messages:
            rename_fields(message.nested_type)
            for field in message.field:
                if field.type_name:
                    field.type_name = renamed(field.type_name)

    schema = copy.deepcopy(schema)
    for file in own_files(schema):
        file.package = f"{prefix}.{file.package}"
        rename_fields(file.message_type)
        for service in file.service:
            for method in service.method:
                method.input_type = renamed(method.input_type)
                method.output_type = renamed(method.output_type)
    return schema


def strip_comments(schema: FileDescriptorSet) -> FileDescriptorSet:
    schema = copy.deepcopy(schema)
    for file in schema.file:
        file.ClearField("source_code_info")
    return schema


def main(name: str, source: str, output: str) -> None:
    real = FileDescriptorSet.FromString(Path(source).read_bytes())
    moved = move_files(real, f"sglang_scheduler/proto/{name}")
    for stem, schema in {
        "messages": prefix_packages(moved, f"schedsdk.{name}"),
        "services": moved,
        "descriptors": strip_comments(real),
    }.items():
        Path(output, f"{stem}.binpb").write_bytes(schema.SerializeToString(deterministic=True))
    for file in own_files(moved):
        print(file.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
