"""A gRPC service as plain functions from a request to its reply or replies."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ..front_end.ports import Ports as Ports
from ..worker import limits
from ..worker.errors import CallError, ErrorKind
from . import field_sizes
from .caller import Caller, Context
from .status import Trailers, status_of

M = TypeVar("M", bound=Message)
# A method becomes a gRPC handler once it is told the port that it is served on.
Method: TypeAlias = "Callable[[int], grpc.RpcMethodHandler[Any, Any]]"


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    methods: Mapping[str, Method]
    stubs: ModuleType  # Reflection shows this package's descriptor set.
    has_standard_health: bool = True
    has_reflection_v1: bool = True  # The real engines have only `v1alpha`.
    has_reflection: bool = True
    # Given the name of a method that is not in the table, this says why it is UNIMPLEMENTED.
    explain_missing: Callable[[str], str] | None = None


def unary(request_type: type[M], handler: Callable[[M], Awaitable[Message]]) -> Method:
    return unary_with_caller(request_type, lambda message, _: handler(message))


def unary_with_caller(
    request_type: type[M], handler: Callable[[M, Caller], Awaitable[Message]]
) -> Method:
    async def serve(port: int, data: bytes, context: Context) -> bytes:
        caller = Caller(context, port, data)
        try:
            reply = _serialise(await handler(_parse(request_type, data), caller))
            context.set_trailing_metadata(caller.trailers())
            return reply
        except Exception as error:
            await _fail(context, error, caller.trailers())

    return lambda port: grpc.unary_unary_rpc_method_handler(partial(serve, port))


def uploading(
    request_type: type[M], handler: Callable[[AsyncIterator[M]], Awaitable[Message]]
) -> Method:
    async def serve(pieces: AsyncIterator[bytes], context: Context) -> bytes:
        try:
            return _serialise(await handler(_parse(request_type, data) async for data in pieces))
        except Exception as error:
            await _fail(context, error)

    return lambda _: grpc.stream_unary_rpc_method_handler(serve)


def streaming(
    request_type: type[M],
    handler: Callable[[M], AsyncGenerator[Message, None]],
    *,
    headers_first: bool = False,
) -> Method:
    """Use `headers_first` where the first reply may be long in coming."""
    return streaming_with_caller(
        request_type, lambda message, _: handler(message), headers_first=headers_first
    )


def streaming_with_caller(
    request_type: type[M],
    handler: Callable[[M, Caller], AsyncGenerator[Message | list[bytes], None]],
    *,
    headers_first: bool = False,
) -> Method:
    """The handler yields a message, or several that it has serialised."""

    # This is no generator, because gRPC would leave a cancelled one for the collector to close.
    async def serve(port: int, data: bytes, context: Context) -> None:
        caller = Caller(context, port, data)
        try:
            if headers_first:
                await context.send_initial_metadata(())
            async with contextlib.aclosing(handler(_parse(request_type, data), caller)) as replies:
                async for reply in replies:
                    for each in reply if isinstance(reply, list) else [reply.SerializeToString()]:
                        await context.write(_within_limit(each))
            context.set_trailing_metadata(caller.trailers())
        except grpc.aio.InternalError:
            return  # The caller left during a write.
        except Exception as error:
            await _fail(context, error, caller.trailers())

    return lambda port: grpc.unary_stream_rpc_method_handler(partial(serve, port))


def _parse(request_type: type[M], data: bytes) -> M:
    field_sizes.check(request_type, data)
    try:
        return request_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        message = f"the request is not a valid {request_type.__name__}"
        if "sampling_params" in request_type.DESCRIPTOR.fields_by_name:
            message += f", or its custom_params nests over {limits.CUSTOM_PARAMS_DEPTH} deep"
        raise CallError(ErrorKind.INVALID, message) from None


def _serialise(reply: Message) -> bytes:
    return _within_limit(reply.SerializeToString())


def _within_limit(data: bytes) -> bytes:
    if len(data) > limits.MESSAGE_BYTES:
        problem = f"a reply has {len(data)} bytes, but the limit is {limits.MESSAGE_BYTES}"
        raise CallError(ErrorKind.OUT_OF_RANGE, problem)
    return data


async def _fail(context: Context, error: Exception, trailers: Trailers = ()) -> NoReturn:
    status = status_of(error)
    await context.abort(status.code, status.message, status.trailers + trailers)
