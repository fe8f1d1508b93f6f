"""A gRPC service as plain functions from a request to its reply or replies."""

import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ..worker import limits
from ..worker.errors import CallError
from . import field_sizes

M = TypeVar("M", bound=Message)
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_log = logging.getLogger(__name__)
_CLOCK_SLACK_S = 0.05


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    methods: Mapping[str, Handler]
    stubs: ModuleType  # The package whose descriptor set reflection shows.
    has_standard_health: bool = True


class Caller:
    """The other end of the call that is being served."""

    def __init__(self, context: _Context, data: bytes = b"") -> None:
        self.data = data  # Its message as it came.
        self._context, self._timeout_s = context, context.time_remaining()
        self.weight_versions: list[str] = []

    def trailers(self) -> tuple[tuple[str, str], ...]:
        listed, most = ",".join(self.weight_versions), limits.VERSIONS_TRAILER_CHARS
        if len(listed) > most:  # An empty entry stands for those left out.
            listed = f"{self.weight_versions[0]},,{listed[-most:].partition(',')[2]}"
        return (("weight-versions", listed),) if listed else ()

    def address(self) -> str:
        return self._context.peer()

    def headers(self) -> dict[str, str]:
        pairs = tuple(self._context.invocation_metadata() or ())
        return {k: v for k, v in pairs if isinstance(v, str) and k != "authorization"}

    def is_out_of_time(self) -> bool:
        """A caller gives up a little before we would, since its timeout is rounded up."""
        if self._timeout_s is None:
            return False
        return self._context.time_remaining() <= _CLOCK_SLACK_S + self._timeout_s / 100


_caller: ContextVar[Caller] = ContextVar("caller")
caller = _caller.get


def unary(request_type: type[M], handler: Callable[[M], Awaitable[Message]]) -> Handler:
    async def serve(data: bytes, context: _Context) -> bytes:
        _caller.set(Caller(context, data))
        try:
            reply = _serialise(await handler(_parse(request_type, data)))
            context.set_trailing_metadata(caller().trailers())
            return reply
        except Exception as error:
            await _fail(context, error)

    return grpc.unary_unary_rpc_method_handler(serve)


def uploading(
    request_type: type[M], handler: Callable[[AsyncIterator[M]], Awaitable[Message]]
) -> Handler:
    async def serve(pieces: AsyncIterator[bytes], context: _Context) -> bytes:
        _caller.set(Caller(context))
        try:
            return _serialise(await handler(_parse(request_type, data) async for data in pieces))
        except Exception as error:
            await _fail(context, error)

    return grpc.stream_unary_rpc_method_handler(serve)


def streaming(
    request_type: type[M],
    handler: Callable[[M], AsyncGenerator[Message, None]],
    *,
    greets: bool = False,
) -> Handler:
    """One that `greets` sends its headers at once, as its first reply may be long in coming."""

    # Not a generator itself: gRPC would leave a cancelled one for the collector to close.
    async def serve(data: bytes, context: _Context) -> None:
        _caller.set(Caller(context, data))
        try:
            if greets:
                await context.send_initial_metadata(())
            async with contextlib.aclosing(handler(_parse(request_type, data))) as replies:
                async for reply in replies:
                    await context.write(_serialise(reply))
            context.set_trailing_metadata(caller().trailers())
        except grpc.aio.InternalError:
            return  # The caller left during a write.
        except Exception as error:
            await _fail(context, error)

    return grpc.unary_stream_rpc_method_handler(serve)


def _parse(request_type: type[M], data: bytes) -> M:
    field_sizes.check(request_type, data)
    try:
        return request_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        message = f"the request is not a valid {request_type.__name__}"
        if "sampling_params" in request_type.DESCRIPTOR.fields_by_name:
            message += f", or its custom_params nests over {limits.CUSTOM_PARAMS_DEPTH} deep"
        raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message) from None


def _serialise(reply: Message) -> bytes:
    data = reply.SerializeToString()
    if len(data) > limits.MESSAGE_BYTES:
        problem = f"a reply has {len(data)} bytes, but the limit is {limits.MESSAGE_BYTES}"
        raise CallError(grpc.StatusCode.OUT_OF_RANGE, problem)
    return data


def as_call_error(error: Exception) -> CallError:
    if isinstance(error, CallError):
        return error
    _log.error("a call failed", exc_info=error)
    message = f"the server failed with {type(error).__name__}; see its log"
    return CallError(grpc.StatusCode.INTERNAL, message)


async def _fail(context: _Context, error: Exception) -> NoReturn:
    failure = as_call_error(error)
    await context.abort(failure.code, failure.message, failure.trailers + caller().trailers())
