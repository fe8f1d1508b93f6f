"""A trainer's calls to SGLang's own service."""

from typing import Any, TypeVar

from google.protobuf.message_factory import GetMessageClass

from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.control import naming_absence
from sglang_scheduler._wire.protobuf_codec import succeeded
from sglang_scheduler._wire.rpc import Rpc, unary
from sglang_scheduler._wire.sglang_control import SglangControl
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

_T = TypeVar("_T")
_METHODS = pb.DESCRIPTOR.services_by_name["SglangService"].methods_by_name


class NativeControl(SglangControl):
    protocol = dialects.SGLANG_NATIVE.name

    def _call(self, route: str, fields: dict[str, Any], answer: _T) -> Rpc[_T]:
        def convert(reply: Any) -> _T:
            # Abort's `success` only tells whether there was a request, and has no message.
            if hasattr(reply, "success") and hasattr(reply, "message"):
                succeeded(reply)
            return answer

        name = "Abort" if route == "abort_request" else route.title().replace("_", "")
        if "tags" in fields:
            fields = {**fields, "tags": pb.StringList(items=fields["tags"])}
        if "shapes" in fields:
            fields = {**fields, "shapes": [pb.Int64List(items=each) for each in fields["shapes"]]}
        request = GetMessageClass(_METHODS[name].input_type)(**fields)
        reply = GetMessageClass(_METHODS[name].output_type)
        rpc = unary(f"/{dialects.SGLANG_NATIVE_SERVICE}/{name}", request, reply, convert)
        return naming_absence(rpc, self.protocol)
