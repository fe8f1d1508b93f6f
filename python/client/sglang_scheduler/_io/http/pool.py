"""One event loop's connections to an HTTP server."""

import asyncio
import contextlib
import socket
import ssl
import time
import urllib.request
from collections import deque
from collections.abc import AsyncIterator
from functools import cached_property

import anyio
import httpx2

from sglang_scheduler._transport import KEEPALIVE_S, HttpTarget

# SGLang closes a connection that has been idle for five seconds, and a request could cross that.
_IDLE_S = 2.0
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
if hasattr(socket, "TCP_KEEPIDLE"):
    _SOCKET_OPTIONS.append((socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_S))


class Pool:
    """Lends each call a connection of its own, however many there are. One loop owns it.

    Each connection is a whole httpx transport, since httpx's own pool looks at every connection
    for every request. A transport follows no redirect, keeps no cookie and reads no .netrc.
    """

    def __init__(self, target: HttpTarget) -> None:
        self._target = target
        self._idle: deque[tuple[float, httpx2.AsyncHTTPTransport]] = deque()  # The oldest is first.
        self._closer: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[httpx2.AsyncHTTPTransport]:
        """Leaving with an exception closes the connection, which ends the server's work."""
        transport = self._idle.pop()[1] if self._idle else self._new()
        try:
            yield transport
        except BaseException:
            with anyio.CancelScope(shield=True):
                await transport.aclose()
            raise
        self._idle.append((time.monotonic() + _IDLE_S, transport))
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
                    await self._idle.popleft()[1].aclose()
        except asyncio.CancelledError:
            await self._close_idle()
            raise

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop()[1].aclose()

    def _new(self) -> httpx2.AsyncHTTPTransport:
        return httpx2.AsyncHTTPTransport(
            verify=self._tls, proxy=self._proxy, socket_options=_SOCKET_OPTIONS
        )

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
