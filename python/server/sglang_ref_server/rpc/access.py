"""TLS and the API keys, in gRPC's terms."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from ..front_end.access import Access

# Orchestrators' probes cannot send a header, and learn only whether the worker is up.
_OPEN_TO_ALL = "/grpc.health.v1.Health/"
# These methods, of any service, only compute or report. Every other one needs the admin key, so a
# new method is closed until it is listed.
_FOR_CALLERS = frozenset(
    (
        *("Generate", "GenerateStream", "Embed", "OpenAiScore", "Detokenize", "Fetch"),
        *("OpenSession", "CloseSession", "HealthCheck", "ServerReflectionInfo"),
        *("GetModelInfo", "GetServerInfo", "GetLoads", "GetTokenizer", "GetWeightVersion"),
        *("ListModels", "ListLoras", "ListLoadedLoRAAdapters", "IsPaused", "IsSleeping"),
        *("SubscribeKvEvents", "GetKvEventSources"),
    )
)


def server_credentials(access: Access) -> grpc.ServerCredentials | None:
    if (tls := access.tls) is None:
        return None
    roots = tls.client_roots
    return grpc.ssl_server_credentials([(tls.private_key, tls.chain)], roots, roots is not None)


def peer_credentials(access: Access) -> grpc.ChannelCredentials | None:
    """A decode worker presents these, and `peer_headers`, to a prefill worker."""
    if (tls := access.tls) is None:
        return None
    return grpc.ssl_channel_credentials(tls.peer_roots, tls.private_key, tls.chain)


def peer_headers(access: Access) -> tuple[tuple[str, str], ...]:
    return () if access.api_key is None else (("authorization", f"Bearer {access.api_key}"),)


def interceptors(access: Access) -> "list[grpc.aio.ServerInterceptor]":
    return [_KeyCheck(access)] if access.api_key or access.admin_api_key else []


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call without the key that it needs, before its message is read."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        path, headers = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        missing = self._access.missing_key(
            headers.get("authorization", ""),
            changes_server=path.rpartition("/")[2] not in _FOR_CALLERS,
        )
        if missing is None or path.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(partial(_refuse, missing))


async def _refuse(key: str, _: Any, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
    problem = f"authorization: the header must be `Bearer` and the server's {key}"
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)
