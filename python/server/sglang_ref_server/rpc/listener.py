"""One port: its services, with the standard health and reflection services beside them."""

import errno
import logging
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc

from ..config import StartupError
from ..front_end.access import Access
from ..worker import limits
from ..worker.hosts import join_address
from .access import interceptors, server_credentials
from .caller import Context
from .service import Service

_log = logging.getLogger(__name__)
_CLOSE_GRACE_S = 5.0  # Callers get this long to read the replies that are already made.
_UNLIMITED = 2**31 - 1
_METHOD_CHARS = 80  # An error quotes this much of a method's name.


def _options() -> list[tuple[str, int]]:
    answer_ms = round(limits.PEER_ANSWER_SECONDS * 1000)
    return [
        ("grpc.so_reuseport", 0),  # A second server would share a busy port in silence.
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
        # Between these two sizes, gRPC would refuse calls at random.
        ("grpc.max_metadata_size", limits.HEADER_BYTES),
        ("grpc.absolute_max_metadata_size", limits.HEADER_BYTES + 1),
        # gRPC would cancel calls that the event loop has yet to pick up, and give no reason. Only
        # the worker knows whether its queue is full, and an admin can change that queue's size.
        ("grpc.server.max_pending_requests", _UNLIMITED),
        ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
        ("grpc.server_max_unrequested_time_in_server", _UNLIMITED),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", round(limits.CALLER_PING_SECONDS * 1000)),
        # Nothing is written to a parked request's caller, so only a ping finds that it is gone.
        ("grpc.keepalive_time_ms", round(limits.PEER_SILENCE_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", answer_ms),
        ("grpc.http2.ping_timeout_ms", answer_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def check_port(host: str, port: int) -> None:
    """gRPC reports a failed bind in several lines, and hides the cause."""
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        for family, kind, _, _, address in addresses:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
            except OSError as error:
                # "localhost" may name an IPv6 address on a machine that has none.
                if len(addresses) == 1 or error.errno == errno.EADDRINUSE:
                    raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {join_address(host, port)}: {reason}") from None


class Listener:
    """Binds a port when it is made, and serves from `start` on. It belongs to the event loop."""

    def __init__(self, host: str, port: int, access: Access) -> None:
        self._server = grpc.aio.server(options=_options(), interceptors=interceptors(access))
        self._health: Any = None
        self._checked_names: tuple[str, ...] = ()
        try:
            address, credentials = join_address(host, port), server_credentials(access)
            if credentials is None:
                self.port = self._server.add_insecure_port(address)
            else:
                self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise StartupError(f"cannot listen on {join_address(host, port)}") from None
        self.address = join_address(host, self.port)

    async def start(self, services: Sequence[Service]) -> None:
        """The standard health service answers alike for each of the services."""
        for service in services:
            methods = {name: method(self.port) for name, method in service.methods.items()}
            handler = grpc.method_handlers_generic_handler(service.name, methods)
            self._server.add_generic_rpc_handlers([handler])
            if (explain := service.explain_missing) is not None:
                self._server.add_generic_rpc_handlers([_MissingMethods(service.name, explain)])
        try:
            self._add_standard_services(services)
        except ImportError as error:
            _log.warning("grpc.health.v1 and reflection are off: %s", error)
        await self.set_health(True)
        await self._server.start()

    async def start_with(self, handler: grpc.GenericRpcHandler) -> None:
        """Leave every method to the handler, those of the standard services too."""
        self._server.add_generic_rpc_handlers([handler])
        await self._server.start()

    async def set_health(self, is_healthy: bool) -> None:
        for name in self._checked_names:
            await self._health.set(name, "SERVING" if is_healthy else "NOT_SERVING")

    async def stop_serving(self) -> None:
        """Tell health checkers to send no more work."""
        if self._health is not None:
            await self._health.enter_graceful_shutdown()

    async def close(self) -> None:
        await self._server.stop(_CLOSE_GRACE_S)

    def _add_standard_services(self, services: Sequence[Service]) -> None:
        from grpc_health.v1 import health, health_pb2_grpc

        from . import reflection

        names = [service.name for service in services]
        served = [service.name for service in services if service.methods]
        if services[0].has_standard_health:
            self._health, self._checked_names = health.aio.HealthServicer(), ("", *names)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
            served.append(health.SERVICE_NAME)
        if services[0].has_reflection:
            stubs = list(dict.fromkeys(service.stubs for service in services))
            reflection.add_to(self._server, served, stubs, with_v1=services[0].has_reflection_v1)


class _MissingMethods(grpc.GenericRpcHandler):
    """Gives a reason for each method that a service lacks, where gRPC itself would give none."""

    def __init__(self, service: str, explain: Callable[[str], str]) -> None:
        self._prefix, self._explain = f"/{service}/", explain

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any] | None":
        path: str = handler_call_details.method
        if not path.startswith(self._prefix):
            return None
        reason = self._explain(path.removeprefix(self._prefix)[:_METHOD_CHARS])
        return grpc.stream_stream_rpc_method_handler(partial(_refuse, reason))


async def _refuse(reason: str, _: Any, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, reason)
