"""Who may call: TLS, and the API key."""

import hmac
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from ..config import ServerConfig, StartupError
from ..worker.hosts import LOOPBACK

# Orchestrators' probes cannot send a header, and learn only whether the worker is up.
_OPEN_TO_ALL = "/grpc.health.v1.Health/"


@dataclass(frozen=True, slots=True)
class Access:
    """The credentials for all of a worker's ports, and those that it presents to a prefill peer."""

    server_credentials: grpc.ServerCredentials | None
    peer_credentials: grpc.ChannelCredentials | None
    headers: tuple[tuple[str, str], ...] = field(repr=False)

    @property
    def interceptors(self) -> "list[grpc.aio.ServerInterceptor]":
        return [_KeyCheck(value) for _, value in self.headers]


def read_access(config: ServerConfig) -> Access:
    key = config.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise StartupError("--api-key must be printable ASCII, with no space at either end")
    if config.enable_admin and key is None and config.host not in LOOPBACK:
        raise StartupError("--enable-admin needs --api-key when --host is not a loopback address")
    headers = () if key is None else (("authorization", f"Bearer {key}"),)
    if not (config.tls_cert and config.tls_key):
        given = (config.tls_cert, config.tls_key, config.tls_client_ca, config.tls_peer_ca)
        if any(each is not None for each in given):
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        return Access(None, None, headers)
    chain, private = _read("--tls-cert", config.tls_cert), _read("--tls-key", config.tls_key)
    try:  # gRPC would only say that it cannot bind.
        paths = map(os.path.expanduser, (config.tls_cert, config.tls_key))
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(next(paths), next(paths), b"")
    except OSError:
        problem = "must be a PEM certificate and its own unencrypted PEM key"
        raise StartupError(f"--tls-cert and --tls-key {problem}") from None
    clients = _roots("--tls-client-ca", config.tls_client_ca)
    peers = _roots("--tls-peer-ca", config.tls_peer_ca) or clients
    server = grpc.ssl_server_credentials([(private, chain)], clients, clients is not None)
    return Access(server, grpc.ssl_channel_credentials(peers, private, chain), headers)


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise StartupError(f"{flag} {path!r}: {error.strerror}") from None


def _roots(flag: str, path: str | None) -> bytes | None:
    if path is None:
        return None
    roots = _read(flag, path)
    try:
        text = roots.decode("ascii", "ignore") or " "
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (OSError, ValueError):
        raise StartupError(f"{flag} {path!r} holds no PEM certificate") from None
    return roots


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses a call without the API key, before its message is read."""

    def __init__(self, expected: str) -> None:
        self._expected = expected.partition(" ")[2].encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        headers = dict(handler_call_details.invocation_metadata)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.encode(errors="replace"), self._expected)
        if (is_right and scheme.lower() == "bearer") or handler_call_details.method.startswith(
            _OPEN_TO_ALL
        ):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: Any, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
    problem = "authorization: the header must be `Bearer` and the server's API key"
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)
