"""The message classes of an RPC, by its path. A service's stubs are loaded when they are needed."""

import functools
import importlib

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sglang_scheduler._wire import dialects

ADMIN_SERVICE = "sglang_ref_server.admin.v1.Admin"
STUBS = {
    dialects.SGLANG_SERVICE: "sglang.sglang_scheduler_pb2",
    dialects.VLLM_SERVICE: "vllm.vllm_engine_pb2",
    dialects.SGLANG_NATIVE_SERVICE: "sglang_api_v1.sglang_api_v1_pb2",
    dialects.VLLM_NATIVE_SERVICE: "vllm_native.vllm_native_pb2",
    dialects.VLLM_CONTROL_SERVICE: "vllm_native.vllm_native_pb2",
    ADMIN_SERVICE: "admin.admin_pb2",
    "sglang_ref_server.handoff.v1.KvHandoff": "handoff.handoff_pb2",
}
# These revisions have the name of SGLang's service, but number their fields in another way.
_EARLY_STUBS = {
    dialects.RC0.name: "sglang_0_5_3rc0.sglang_scheduler_pb2",
    dialects.RC2.name: "sglang_0_5_3rc2.sglang_scheduler_pb2",
}


def split(method: str) -> tuple[str, str]:
    """Return the service's full name and the RPC's own."""
    service, _, name = method.removeprefix("/").partition("/")
    return service, name


@functools.lru_cache(maxsize=512)
def description(method: str, protocol: str = "") -> MethodDescriptor | None:
    """Return None if no stub has the RPC."""
    service, name = split(method)
    stubs = STUBS.get(service)
    if service == dialects.SGLANG_SERVICE:
        stubs = _EARLY_STUBS.get(protocol, stubs)
    if stubs is None:
        return None
    file = importlib.import_module(f"sglang_scheduler.proto.{stubs}").DESCRIPTOR
    methods = file.services_by_name[service.rpartition(".")[2]].methods_by_name
    found: MethodDescriptor | None = methods.get(name)
    return found


def message_types(method: str, protocol: str = "") -> tuple[type[Message], type[Message]] | None:
    """Return the classes of the request and the reply, or None if no stub has the RPC."""
    if (found := description(method, protocol)) is None:
        return None
    return GetMessageClass(found.input_type), GetMessageClass(found.output_type)
