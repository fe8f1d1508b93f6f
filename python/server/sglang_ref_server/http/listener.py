"""The HTTP port of one worker, and its connections."""

import asyncio
import logging
import socket
from collections.abc import Iterable
from functools import partial

from aiohttp import web

from ..config import ServerConfig, StartupError
from ..front_end.access import Access
from ..worker import limits
from ..worker.hosts import LOOPBACK, join_address
from .errors import refusal
from .exchange import refused, serve
from .gate import Gate
from .route import Route

_CLOSE_GRACE_S = 2.5  # Callers get twice this to read the replies that are already made.
_PROBES = 6
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # aiohttp would log callers' raw bytes.


class HttpListener:
    """Binds a port when it is made, and serves from `start` on. It belongs to the event loop."""

    def __init__(self, config: ServerConfig, access: Access) -> None:
        self._config, self._access = config, access
        self._socket = _bind(config.host, config.http_port or 0)
        self.port: int = self._socket.getsockname()[1]
        self._started: tuple[asyncio.Server, web.Server] | None = None

    async def start(self, routes: Iterable[Route]) -> None:
        config, tls = self._config, self._access.tls
        is_local = self._socket.getsockname()[0] in LOOPBACK
        gate = Gate(
            routes, self._access, has_admin=config.enable_admin, host=config.host, is_local=is_local
        )

        async def handle(request: web.BaseRequest) -> web.StreamResponse:
            assert isinstance(request.protocol, _Connection)
            request.protocol.note_request()
            return await serve(gate, request)

        # Without the cancellation, a request would run on after its connection had closed.
        connections = web.Server(handle, handler_cancellation=True)
        acceptor = await asyncio.get_running_loop().create_server(
            partial(_Connection, connections),
            sock=self._socket,
            backlog=socket.SOMAXCONN,
            ssl=tls.context if tls else None,
        )
        self._started = acceptor, connections

    async def close(self) -> None:
        if self._started is None:
            self._socket.close()
            return
        acceptor, connections = self._started
        acceptor.close()
        transports = [each.transport for each in connections.connections if each.transport]
        connections.pre_shutdown()
        await connections.shutdown(_CLOSE_GRACE_S)
        for transport in transports:  # A close would wait for ever for a caller who does not read.
            transport.abort()


def _bind(host: str, port: int) -> socket.socket:
    """Of a name's addresses, one for IPv4 is preferred, since every client tries that."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        bound = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except OSError as error:
        problem = f"cannot listen on {join_address(host, port)}: {error.strerror}"
        raise StartupError(problem) from None
    # Nothing is written to a waiting request's caller, so only a probe finds that it is gone.
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_KEEPIDLE", limits.PEER_SILENCE_SECONDS),
        ("TCP_KEEPINTVL", limits.PEER_ANSWER_SECONDS / _PROBES),
        ("TCP_KEEPCNT", _PROBES),
    ):
        if hasattr(socket, name):
            bound.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), max(round(value), 1))
    return bound


class _Connection(web.RequestHandler):
    """One caller's connection. It is closed if a request's head is too long in coming."""

    def __init__(self, connections: web.Server) -> None:
        super().__init__(
            connections,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=limits.IDLE_CONNECTION_SECONDS,
            logger=_SILENT,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=limits.HEADER_BYTES,
            max_field_size=limits.HEADER_BYTES,
            max_headers=limits.HEADERS,
            auto_decompress=False,
        )
        self._first_wait: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp's own timeout begins only after the first request.
        loop = asyncio.get_running_loop()
        self._first_wait = loop.call_later(limits.IDLE_CONNECTION_SECONDS, self.force_close)

    def note_request(self) -> None:
        if self._first_wait is not None:
            self._first_wait.cancel()

    def connection_lost(self, exc: BaseException | None) -> None:
        self.note_request()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer what is not HTTP, without repeating it."""
        most = f"{limits.HEADERS} headers and {limits.HEADER_BYTES} bytes"
        response = refused(refusal(status, f"the request must be HTTP/1.1, with at most {most}"))
        response.force_close()
        return response
