"""What the codecs for services of protobuf messages have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler import _checks, info
from sglang_scheduler._wire.codec import Codec
from sglang_scheduler._wire.rpc import Rpc, unary
from sglang_scheduler.errors import SchedulerError, ServerError, UnsupportedError

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


class ProtobufCodec(Codec):
    """Describes calls by their method's name, and names an RPC that the server turns out to lack.

    An RPC is sent even if the revision lacks it, since later releases of it may have it.
    """

    def _path(self, method: str) -> str:
        """A method of another service than the dialect's is given as "service/method"."""
        return f"/{method}" if "/" in method else f"/{self.dialect.service}/{method}"

    def _unary(
        self, method: str, request: Message, reply: type[_M], convert: Callable[[_M], _T]
    ) -> Rpc[_T]:
        return self._naming_absence(unary(self._path(method), request, reply, convert))

    def _naming_absence(self, rpc: Rpc[_T]) -> Rpc[_T]:
        def on_error(error: ServerError) -> _T:
            raise self._explain(rpc.path, error)

        return dataclasses.replace(rpc, on_error=on_error)

    def _explain(self, path: str, error: ServerError) -> SchedulerError:
        if self.dialect.has_every_rpc or error.code is not StatusCode.UNIMPLEMENTED:
            return self._with_remark(path, error)
        method, name = path.rpartition("/")[2], self.dialect.name
        return UnsupportedError(f"this server (protocol {name}) lacks {method}: {error}")

    def _with_remark(self, path: str, error: ServerError) -> ServerError:
        """The engines' own services answer an unknown call with no words at all."""
        if error.code is StatusCode.UNIMPLEMENTED and (self.dialect.doubt or not error.message):
            absence = f"the server lacks {path}, so its protocol may not be {self.dialect.name}"
            error._remark = f" ({self.dialect.doubt or absence})"
        return error


def proto_flag(name: str, value: _T) -> _T:
    """Protobuf takes an integer for a flag, and raises OverflowError for a large one."""
    if isinstance(value, int):
        _checks.integer(-(2**63), 2**63 - 1)(name, int(value))
    return value


def profile_fields(options: info.ProfileOptions) -> dict[str, Any]:
    """Check what protobuf would misread."""
    fields: dict[str, Any] = dict(options)
    if options.get("activities") is not None:
        fields["activities"] = _checks.listed("activities", options["activities"])
    for name in ("with_stack", "record_shapes", "profile_by_stage"):
        proto_flag(name, options.get(name))
    return fields


def succeeded(reply: Any) -> Any:
    if not reply.success:
        raise ServerError(StatusCode.FAILED_PRECONDITION, reply.message)
    return reply
