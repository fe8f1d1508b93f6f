"""Takes credentials out of a call before it is stored. All other bytes stay as they were sent.

A field that the stubs do not know, or of an RPC that they do not know, is searched as a message
if it reads as one, and else as text.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import ListValue, Value

from sglang_scheduler._protobuf_fields import Field
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.fields import delimited_fields, rewritten
from sglang_scheduler._recording.schemas import description
from sglang_scheduler._recording.secret_text import (
    REDACTED,
    is_secret_name,
    may_hold_secret,
    owning_flags,
    redacted_text,
)

# A replay is only true if prompts, outputs and constraints are stored word for word.
_VERBATIM = frozenset(
    {"text", "texts", "original_text", "prompt", "documents", "request_id", "request_ids", "rid"}
    | {"stop", "stop_regex", "stop_string", "stop_strings", "matched_stop_str", "matched"}
    | {"regex", "json", "json_schema", "grammar", "ebnf", "ebnf_grammar", "structural_tag"}
    | {"choice", "choices"}
)
_SHORTEST_KEY = 8  # A shorter one would be found by chance.
_DEEPEST = 100  # Protobuf's own parsers stop here.
_REDACTED_VALUE = Value(string_value=REDACTED).SerializeToString()
_EMPTY_VALUES = (b"", b"\x08\x00", b"\x1a\x00", b"\x20\x00", b"\x20\x01")  # null, "", false, true


def keys_in(metadata: Iterable[tuple[str, str | bytes]]) -> list[bytes]:
    """Return the credentials in a call's metadata, which a server might say back."""
    values = (value for name, value in metadata if is_secret_name(name))
    keys = (v if isinstance(v, bytes) else _encode(v.rpartition(" ")[2]) for v in values)
    return [key for key in keys if len(key) >= _SHORTEST_KEY]


def redacted(call: Call, keys: Sequence[bytes] = ()) -> Call:
    """Return the call without its credentials, and with stars wherever one of `keys` was."""
    if call.method.startswith("/grpc.reflection."):  # A schema has the names of secrets only.
        return _with_redacted_status(call, keys)
    reply_type = getattr(description(call.method), "output_type", None)
    return dataclasses.replace(
        _with_redacted_status(call, keys),
        requests=[_starred(redacted_request(call.method, each), keys) for each in call.requests],
        replies=[_starred(_message(each, reply_type), keys) for each in call.replies],
    )


def redacted_request(method: str, request: bytes) -> bytes:
    if method.startswith("/grpc.reflection."):
        return request
    return _message(request, getattr(description(method), "input_type", None))


def _with_redacted_status(call: Call, keys: Sequence[bytes]) -> Call:
    def text(value: str) -> str:
        return _starred(_text(_encode(value)), keys).decode(errors="replace")

    def trailer(name: str, value: str | bytes) -> str | bytes:
        if isinstance(value, str):
            return REDACTED if is_secret_name(name) else text(value)
        return REDACTED.encode() if is_secret_name(name) else _starred(_message(value, None), keys)

    trailers = [(name, trailer(name, value)) for name, value in call.trailers]
    return dataclasses.replace(call, details=text(call.details), trailers=trailers)


def _starred(data: bytes, keys: Sequence[bytes]) -> bytes:
    for key in keys:
        data = data.replace(key, b"*" * len(key))  # A message's lengths stay right.
    return data


def _message(data: bytes, schema: Any, depth: int = 0) -> bytes:
    if not may_hold_secret(data):
        return data
    if depth > _DEEPEST or (fields := delimited_fields(data)) is None:
        return _text(data)
    if schema and schema.full_name == ListValue.DESCRIPTOR.full_name:
        data, fields = _without_secret_arguments(data, fields)
    known = schema.fields_by_number if schema else {}
    is_pair = not schema or [each.name for each in schema.fields] == ["key", "value"]
    names = (data[each.start : each.end] for each in fields if is_pair and each.number == 1)
    is_secret = is_secret_name(next(names, b"").decode(errors="replace"))

    def change(number: int, value: bytes) -> bytes:
        field = known.get(number)
        if is_secret and number == 2:
            return _blank(value, field)
        return _field(value, field, depth + 1)

    changed = rewritten(data, fields, change)
    # Some text reads as a message by chance.
    return _text(data) if not schema and changed == data and _is_text(data) else changed


def _without_secret_arguments(data: bytes, fields: list[Field]) -> tuple[bytes, list[Field]]:
    """A Struct's list may be a command line."""
    flags = owning_flags(_string_in(data[each.start : each.end]) for each in fields)
    data = rewritten(
        data, fields, lambda _, value: _REDACTED_VALUE if is_secret_name(next(flags)) else value
    )
    return data, delimited_fields(data) or []


def _string_in(value: bytes) -> str:
    try:
        return Value.FromString(value).string_value
    except DecodeError:
        return ""


def _field(value: bytes, field: Any, depth: int) -> bytes:
    if field is None:
        return _message(value, None, depth)
    if field.name in _VERBATIM or field.type == FieldDescriptor.TYPE_BYTES:
        return value
    if field.type == FieldDescriptor.TYPE_STRING:
        return _text(value)
    if field.message_type is not None:
        return _message(value, field.message_type, depth)
    # A single number is not length-delimited, so another revision has something else here.
    return value if field.default_value == [] else _message(value, None, depth)


def _blank(value: bytes, field: Any) -> bytes:
    """Replace the value of a map's entry, which is text or a Struct's Value."""
    if value in _EMPTY_VALUES:
        return value
    is_message = field.message_type is not None if field else not _is_text(value)
    return _REDACTED_VALUE if is_message else REDACTED.encode()


def _is_text(data: bytes) -> bool:
    return data.isascii() and data.decode().isprintable()


def _text(data: bytes) -> bytes:
    try:
        return _encode(redacted_text(data.decode())) if may_hold_secret(data) else data
    except UnicodeDecodeError:
        return data


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")
