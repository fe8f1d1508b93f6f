"""One event loop's connections to an HTTP server."""

import asyncio
import contextlib
import os
import socket
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

import anyio
import httpx2

from sglang_scheduler._transport import KEEPALIVE_S, HttpTarget

# SGLang closes a connection that has been idle for five seconds, and a request could cross that.
_IDLE_S = 2.0
_CONNECT_TIMEOUT_S = 20.0
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
if hasattr(socket, "TCP_KEEPIDLE"):
    _SOCKET_OPTIONS.append((socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_S))


class Connection:
    """One socket, opened on demand, for one request at a time. One loop owns it.

    It is a whole httpx transport, since httpx's own pool looks at every connection for every
    request. A transport follows no redirect, keeps no cookie and reads no .netrc.
    """

    def __init__(self, tls: ssl.SSLContext, proxy: str | None) -> None:
        self._transport = httpx2.AsyncHTTPTransport(
            verify=tls,
            proxy=proxy,
            socket_options=_SOCKET_OPTIONS,
            # The pool's task cannot close it in time while the caller's own work blocks the loop.
            limits=httpx2.Limits(keepalive_expiry=_IDLE_S),
        )
        self._socket: socket.socket | None = None
        self._pid = os.getpid()

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        request.extensions = {"timeout": {"connect": _CONNECT_TIMEOUT_S}, "trace": self._trace}
        return await self._transport.handle_async_request(request)

    def hang_up(self) -> None:
        """Tell the server at once. Closing would not, while a forked process has the socket."""
        if self._socket is not None and self._pid == os.getpid():
            # What uvloop gives in place of the socket cannot be shut down, but its copy can.
            with contextlib.suppress(OSError), self._socket.dup() as copy:
                copy.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._transport.aclose()

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            self._socket = details["return_value"].get_extra_info("socket")


class Pool:
    """Lends each call a connection of its own, however many there are. One loop owns it."""

    def __init__(self, target: HttpTarget) -> None:
        self._target = target
        self._idle: deque[tuple[float, Connection]] = deque()  # The oldest is first.
        self._closer: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Leaving with an exception closes the connection."""
        connection = self._idle.pop()[1] if self._idle else Connection(self._tls, self._proxy)
        try:
            yield connection
        except BaseException:
            await connection.close()
            raise
        self._idle.append((time.monotonic() + _IDLE_S, connection))
        if self._closer is None or self._closer.done():
            self._closer = asyncio.create_task(self._close_when_idle())

    async def close(self) -> None:
        if self._closer is not None:
            self._closer.cancel()
            await asyncio.wait([self._closer])
        await self._close_idle()

    async def _close_when_idle(self) -> None:
        """As a task, this is cancelled when `asyncio.run` ends, so no socket outlives its loop."""
        try:
            while self._idle:
                if (wait_s := self._idle[0][0] - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                else:
                    await self._idle.popleft()[1].close()
        except asyncio.CancelledError:
            await self._close_idle()
            raise

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop()[1].close()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        if (tls := self._target.tls) is None:  # httpx would load the system's roots for nothing.
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file is not None:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")  # It must not prompt.
        return context

    @cached_property
    def _proxy(self) -> str | None:
        """A proxy would take loopback for its own."""
        scheme, _, rest = self._target.url.partition("://")
        if self._target.is_local or urllib.request.proxy_bypass(rest.partition("/")[0]):
            return None
        proxy = urllib.request.getproxies().get(scheme)
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy
