"""The HTTP port of one worker."""

import socket
from collections.abc import Iterable
from functools import partial

from aiohttp import web

from ..config import StartupError
from ..worker import limits
from ..worker.hosts import join_address
from .exchange import serve
from .route import Route

_CLOSE_GRACE_S = 5.0  # Callers get this long to read the replies that are already made.


class HttpListener:
    """Binds a port when it is made, and serves from `start` on. It belongs to the event loop."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host.strip("[]"), port), family=family)
        except OSError as error:
            raise StartupError(f"cannot listen on {join_address(host, port)}: {error}") from None
        self.port: int = self._socket.getsockname()[1]
        self._runner: web.AppRunner | None = None

    async def start(self, routes: Iterable[Route]) -> None:
        app = web.Application(client_max_size=limits.MESSAGE_BYTES)
        for route in routes:
            for method in route.methods:
                app.router.add_route(method, route.path, partial(serve, route))
        # Without the cancellation, a request would run on after its connection had closed.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_GRACE_S
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=socket.SOMAXCONN).start()

    async def close(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()
        self._socket.close()
