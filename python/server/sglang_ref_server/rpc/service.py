"""A gRPC service as plain functions from a request to its reply or replies."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from . import limits
from .errors import CallError

M = TypeVar("M", bound=Message)
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    methods: "Mapping[str, grpc.RpcMethodHandler[Any, Any]]"
    descriptors: bytes  # The FileDescriptorSet that reflection shows.


def unary(
    request_type: type[M], handler: Callable[[M], Awaitable[Message]]
) -> "grpc.RpcMethodHandler[Any, Any]":
    async def serve(data: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> bytes:
        try:
            return _serialise(await handler(_parse(request_type, data)))
        except Exception as error:
            await context.abort(*_status(error))

    return grpc.unary_unary_rpc_method_handler(serve)


def streaming(
    request_type: type[M],
    handler: Callable[[M], AsyncGenerator[Message, None]],
    *,
    greets: bool = False,
) -> "grpc.RpcMethodHandler[Any, Any]":
    """One that `greets` sends its headers at once, as its first reply may be long in coming."""

    # Not a generator itself: gRPC would leave a cancelled one for the collector to close.
    async def serve(data: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        try:
            if greets:
                await context.send_initial_metadata(())
            async with contextlib.aclosing(handler(_parse(request_type, data))) as replies:
                async for reply in replies:
                    await context.write(_serialise(reply))
        except grpc.aio.InternalError:
            return  # The caller left during a write.
        except Exception as error:
            await context.abort(*_status(error))

    return grpc.unary_stream_rpc_method_handler(serve)


def _parse(request_type: type[M], data: bytes) -> M:
    try:
        return request_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        message = f"the request is not a valid {request_type.__name__}"
        raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message) from None


def _serialise(reply: Message) -> bytes:
    data = reply.SerializeToString()
    if len(data) > limits.MESSAGE_BYTES:
        problem = f"a reply has {len(data)} bytes, but the limit is {limits.MESSAGE_BYTES}"
        raise CallError(grpc.StatusCode.OUT_OF_RANGE, problem)
    return data


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, CallError):
        return error.code, error.message
    _log.error("a call failed", exc_info=error)
    return grpc.StatusCode.INTERNAL, f"the server failed with {type(error).__name__}; see its log"
