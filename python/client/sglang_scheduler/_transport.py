"""Addresses, channel settings and deadlines, for both clients."""

import time

from grpc import StatusCode

from sglang_scheduler._request import check_text, check_timeout
from sglang_scheduler._wire.rpc import MAX_MESSAGE_BYTES
from sglang_scheduler.errors import ServerError

CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # SGLang up to 0.5.9 drops a quiet call that is pinged more often than every five minutes.
    ("grpc.keepalive_time_ms", 330_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # With its retry layer on, grpcio 1.64 to 1.71 can hang past any deadline in a blocking
    # streaming call made after the server has gone.
    ("grpc.enable_retries", 0),
)
QUERY_TIMEOUT_S = 60.0  # Upstream's HealthCheck alone may take 20 s.
# After Abort, upstream may leave the stream open for ever. This is how long it gets to end it.
ABORT_GRACE_S = 1.0


def grpc_target(target: str) -> str:
    """Take off `grpc://`. gRPC's own schemes, such as `unix:` and `dns:`, pass through."""
    address = check_text("target", target).strip().removeprefix("grpc://").rstrip("/")
    if not address or address.startswith(("http://", "https://", "grpcs://")):
        raise ValueError(f"target must be HOST:PORT or grpc://HOST:PORT, got {target!r}")
    return address


def closed_error() -> ServerError:
    return ServerError(StatusCode.CANCELLED, "the client is closed")


class Deadline:
    """One time limit for all the steps of a call."""

    def __init__(self, timeout_s: float | None) -> None:
        self._end: float | None = None
        if timeout_s is not None:
            self._end = time.monotonic() + check_timeout("timeout_s", timeout_s)

    def remaining_s(self) -> float | None:
        """Raises once the time is up."""
        if self._end is None:
            return None
        if (remaining_s := self._end - time.monotonic()) <= 0:
            raise self.error()
        return remaining_s

    @staticmethod
    def error() -> ServerError:
        return ServerError(StatusCode.DEADLINE_EXCEEDED, "timeout_s passed before the call began")
