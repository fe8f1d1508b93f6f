"""The caller's end of a gRPC call, as the worker needs it."""

from typing import TypeAlias

import grpc

from ..worker import limits
from .sockets import drop_connection
from .status import Trailers

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_CLOCK_SLACK_S = 0.05


class Caller:
    """The worker's `CallContext` for gRPC. It lasts for one call, on the event loop."""

    def __init__(self, context: Context, port: int, data: bytes) -> None:
        self.data = data  # These are the request's bytes as they came.
        self.weight_versions: list[str] = []
        self.gets_versions = True  # No real engine sends their trailer.
        self._context, self._port, self._timeout_s = context, port, context.time_remaining()

    def trailers(self) -> Trailers:
        listed, most = ",".join(self.weight_versions), limits.VERSIONS_TRAILER_CHARS
        if len(listed) > most:  # An empty entry stands for those left out.
            first = self.weight_versions[0]
            listed = f"{first},,{listed[len(first) + 1 - most :].partition(',')[2]}"
        return (("weight-versions", listed),) if listed and self.gets_versions else ()

    def headers(self) -> dict[str, str]:
        pairs = tuple(self._context.invocation_metadata() or ())
        return {k: v for k, v in pairs if isinstance(v, str) and k != "authorization"}

    def is_out_of_time(self) -> bool:
        """A caller gives up a little before we would, since its timeout is rounded up."""
        if self._timeout_s is None:
            return False
        return self._context.time_remaining() <= _CLOCK_SLACK_S + self._timeout_s / 100

    def drop_connection(self) -> None:
        drop_connection(self._context.peer(), self._port)
