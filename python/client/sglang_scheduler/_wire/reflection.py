"""The two questions that detection asks of server reflection, without its stubs.

The method is a stream both ways, but one request and a half-close make it an ordinary call.
"""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from sglang_scheduler._wire.rpc import Rpc, parse

_PATH = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
_FILE_CONTAINING_SYMBOL, _LIST_SERVICES = 4, 7  # These are field numbers of the request.
_FILES, _SERVICES = 4, 6  # These are field numbers of the response.
_LENGTH_DELIMITED = 2


def services() -> Rpc[list[str]]:
    def decode(replies: list[bytes]) -> list[str]:
        return [name.decode(errors="replace") for name in _nested(replies, _SERVICES, 1, 1)]

    return Rpc(_PATH, _request(_LIST_SERVICES, ""), decode)


def fields_beside(service: str) -> Rpc[dict[tuple[str, int], str]]:
    """Ask for the name of each field in the service's package, by its message and number."""

    def decode(replies: list[bytes]) -> dict[tuple[str, int], str]:
        files = [parse(FileDescriptorProto, data) for data in _nested(replies, _FILES, 1)]
        return {
            (message.name, field.number): field.name
            for file in files
            if file.package == service.rpartition(".")[0]
            for message in file.message_type
            for field in message.field
        }

    return Rpc(_PATH, _request(_FILE_CONTAINING_SYMBOL, service), decode)


def _request(number: int, text: str) -> bytes:
    assert len(text) < 128  # Its length must fit in one byte.
    return bytes([number << 3 | _LENGTH_DELIMITED, len(text)]) + text.encode()


def _nested(messages: list[bytes], *numbers: int) -> list[bytes]:
    """Return the values at the end of a path of field numbers."""
    for number in numbers:
        messages = [
            field.data
            for message in messages
            for field in UnknownFieldSet(parse(Empty, message))  # type: ignore[attr-defined]
            if field.field_number == number and isinstance(field.data, bytes)
        ]
    return messages
