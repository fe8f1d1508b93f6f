"""Compares two calls field by field."""

import math
import re

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

TOLERANCE = 1e-3  # On a logprob, in float32.
ABSENT = "nothing"

# These fields differ between two runs of one engine.
VOLATILE = (
    *("timestamp", "start_time", "last_receive_timestamp", "uptime_seconds", "startup_time"),
    *("gen_throughput", "avg_throughput", "cache_hit_rate", "weight_gb"),
    "active_requests",  # SGLang goes on counting some calls that earlier callers left.
    *("server_args.port", "server_args.random_seed"),
    *("e2e_latency", "instance_id", "internal_states", "replies.port", "node_listeners"),
)
_OF_A_DRAW = ("output_ids", "output_logprobs", "finish_reason")


def fields_of(engine, call):
    """Returns a call as plain values. Samples race each other, so replies are sorted by sample."""
    request, reply = engine.message_types(call.method) or _other_types(call.method)
    replies = [_fields(reply.FromString(data)) for data in call.replies]
    if engine.draws_to_score and call.case.startswith("score/"):
        for body in (body for each in replies for body in _bodies(each)):
            body |= dict.fromkeys(_OF_A_DRAW)
        for each in replies:
            each.pop("outputs", None)  # vLLM's own service has nothing else in this.
    return {
        "method": call.method,
        "requests": [_fields(request.FromString(data)) for data in call.requests],
        "replies": sorted(replies, key=_sample_index),
        "status": call.status,
        "details": call.details,
        "trailers": dict(call.trailers),
    }


def differences(recorded, found, free=VOLATILE, path=""):
    """Yields a line for each value that differs, unless its path ends in one of `free`."""
    if any(re.sub(r"\[\d+\]", "", path).endswith(f".{name}") for name in free):
        return
    if isinstance(recorded, dict) and isinstance(found, dict):
        for key in sorted(recorded.keys() | found.keys()):
            pair = recorded.get(key, ABSENT), found.get(key, ABSENT)
            yield from differences(*pair, free, f"{path}.{key}")
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        for index, pair in enumerate(zip(recorded, found, strict=True)):
            yield from differences(*pair, free, f"{path}[{index}]")
    elif recorded != found and not _are_close(recorded, found):
        yield f"{path[1:]}: expected {recorded!s:.600}, found {found!s:.600}"


def _are_close(*pair):
    # Protobuf leaves out a float that is exactly 0.
    one, other = (0.0 if each is ABSENT else each for each in pair)
    are_numbers = all(type(each) in (int, float) for each in (one, other))
    has_float = float in map(type, pair)
    return are_numbers and has_float and math.isclose(one, other, rel_tol=0, abs_tol=TOLERANCE)


def _fields(message):
    fields = MessageToDict(message, preserving_proto_field_name=True)
    if isinstance(message, ServerReflectionResponse):
        fields |= _described_schema(message)
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return fields | {"bytes_in_unknown_fields": size - message.ByteSize()}


def _other_types(method):
    if method.endswith("/ServerReflectionInfo"):
        return ServerReflectionRequest, ServerReflectionResponse
    if method == "/grpc.health.v1.Health/Check":
        return HealthCheckRequest, HealthCheckResponse
    # Detection asks this of the services that an engine does not have.
    assert method.endswith("/GetModelInfo"), f"no stub reads {method}"
    return Empty, Empty


def _described_schema(reply):
    """The order of a schema's declarations means nothing, so they are listed by name."""
    if reply.HasField("list_services_response"):
        services = reply.list_services_response.service
        return {"list_services_response": {each.name: True for each in services}}
    file = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
    fields = {
        f"{message.name}.{field.name}": (field.number, field.label, field.type, field.type_name)
        for message in file.message_type
        for field in message.field
    }
    methods = {
        f"{service.name}.{each.name}": (each.input_type, each.output_type, each.server_streaming)
        for service in file.service
        for each in service.method
    }
    return {"file_descriptor_response": fields | methods}


def _sample_index(reply):
    return next((body["index"] for body in _bodies(reply) if "index" in body), 0)


def _bodies(reply):
    return [each for each in reply.values() if isinstance(each, dict)]
