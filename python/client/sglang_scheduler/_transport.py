"""Addresses, channel settings and deadlines, for both clients."""

import ipaddress
import os
import random
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from grpc import StatusCode

from sglang_scheduler import _checks
from sglang_scheduler._wire.dialects import SGLANG_HTTP
from sglang_scheduler._wire.rpc import MAX_MESSAGE_BYTES
from sglang_scheduler.errors import ServerError
from sglang_scheduler.options import Tls

KEEPALIVE_S = 330
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # SGLang up to 0.5.9 drops a quiet call that is pinged more often than every five minutes.
    ("grpc.keepalive_time_ms", KEEPALIVE_S * 1000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # With its retry layer on, grpcio 1.64 to 1.71 can hang past any deadline in a blocking
    # streaming call made after the server has gone.
    ("grpc.enable_retries", 0),
    # By default the channel waits a second to reconnect, and a retry would fail meanwhile.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
QUERY_TIMEOUT_S = 60.0  # Upstream's HealthCheck alone may take 20 s.
# After Abort, upstream may leave the stream open for ever. This is how long it gets to end it.
ABORT_GRACE_S = 1.0
READ_AHEAD = 16  # A call that is one of several is read at most this many messages early.
_GRPC_SCHEME = re.compile(r"(dns|ipv4|ipv6):(//[^/]*/)?/?")
_TARGETS = "HOST:PORT, grpc://HOST:PORT or http://HOST:PORT"
_HTTP_SCHEMES = ("http://", "https://")
_URL_AFTER_SCHEME = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?(/[\w.~%/:+=-]*)?", re.ASCII)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0
_JITTER = random.SystemRandom()  # This leaves a program's seeded generator alone.


@dataclass(frozen=True, slots=True)
class HttpTarget:
    url: str
    """Each route's path is added to this."""
    tls: Tls | None
    is_local: bool


class Endpoint:
    """Says where and how a client connects. It never changes, so threads may share it.

    gRPC's own schemes, such as `unix:`, pass through. It holds only plain values, so that it can be
    pickled. `protocol` is the one that was stated, or that the target's scheme implies.
    """

    def __init__(
        self,
        target: str,
        tls: bool | Tls,
        metadata: Mapping[str, str] | None,
        max_retries: int,
        *,
        api_key: str | None = None,
        shares_socket: bool = True,
        protocol: str | None = None,
    ) -> None:
        address = _checks.check_text("target", target).strip()
        tls = tls or address.startswith(("grpcs://", "https://"))
        self._address = address.removeprefix("grpc://").removeprefix("grpcs://").rstrip("/")
        if not self._address:
            raise ValueError(f"target must be {_TARGETS}, got {target!r}")
        files = (Tls() if tls is True else tls) if tls else None
        self._pems = None if files is None else _read_pems(files)
        is_url = address.startswith(_HTTP_SCHEMES)
        self.protocol = SGLANG_HTTP.name if is_url and protocol is None else protocol
        self.http = _http_target(address, files) if self.protocol == SGLANG_HTTP.name else None
        if is_url and self.http is None:
            raise ValueError(
                f"an HTTP target has the protocol {SGLANG_HTTP.name}, not "
                f"{_checks.shown(protocol)}. For gRPC, give HOST:PORT"
            )
        self.metadata = _checks.metadata("metadata", metadata or {})
        if api_key is not None:
            if "authorization" in dict(self.metadata):
                raise ValueError("api_key and metadata['authorization'] cannot both be given")
            self.metadata += (("authorization", _bearer(api_key)),)
        self.max_retries: int = _checks.integer(0)("max_retries", max_retries)
        # gRPC gives equal channels one socket, which a scripted drop would close for them all.
        self._options = (
            *_CHANNEL_OPTIONS,
            ("grpc.use_local_subchannel_pool", int(not shares_socket)),
            # gRPC obeys https_proxy even for loopback, which a proxy would take for its own.
            ("grpc.enable_http_proxy", int(not is_local(self._address))),
        )

    def open(self, module: Any, overrides: Iterable[tuple[str, int]] = ()) -> Any:
        """Open a gRPC channel with `module`, which is `grpc` or `grpc.aio`."""
        options = tuple(dict([*self._options, *overrides]).items())
        if self._pems is None:
            return module.insecure_channel(self._address, options)
        credentials = grpc.ssl_channel_credentials(*self._pems)
        return module.secure_channel(self._address, credentials, options)


def _http_target(address: str, tls: Tls | None) -> HttpTarget:
    rest = (address.partition("://")[2] if address.startswith(_HTTP_SCHEMES) else address).rstrip(
        "/"
    )
    if "@" in rest:  # The message leaves out what may be a password.
        raise ValueError("an HTTP target cannot hold a user or a password; give api_key instead")
    try:
        parts = urlsplit(f"//{rest}")
        is_valid = _URL_AFTER_SCHEME.fullmatch(rest) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"an HTTP target must be http://HOST:PORT[/PATH], got {address!r}")
    if tls is not None:  # The files are read again on connecting, maybe from another folder.
        files = {name: getattr(tls, name) for name in ("ca_file", "cert_file", "key_file")}
        tls = Tls(**{name: file and os.path.abspath(file) for name, file in files.items()})
    return HttpTarget(f"{'https' if tls else 'http'}://{rest}", tls, _is_loopback(parts.netloc))


def is_local(address: str) -> bool:
    """Return whether a gRPC target names this machine in a way that no other machine could use."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    scheme = _GRPC_SCHEME.match(address)
    return all(map(_is_loopback, address[scheme.end() if scheme else 0 :].split(",")))


def _is_loopback(address: str) -> bool:
    if address.startswith("["):
        host = address[1:].partition("]")[0]
    else:
        host = address.partition(":")[0] if address.count(":") == 1 else address
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    number = getattr(number, "ipv4_mapped", None) or number
    return number.is_loopback or number.is_unspecified


def _bearer(api_key: object) -> str:
    if not (isinstance(api_key, str) and api_key and api_key.isascii() and api_key.isprintable()):
        # The key is a secret, so the message leaves it out.
        raise ValueError("api_key must be printable ASCII text, and not empty")
    return f"Bearer {api_key}"


def _read_pems(tls: Tls) -> list[bytes | None]:
    if not isinstance(tls, Tls):
        raise TypeError(f"tls must be True, False or a Tls, got {type(tls).__name__}")
    if (tls.cert_file is None) != (tls.key_file is None):
        raise ValueError("tls needs cert_file and key_file together")
    files = (tls.ca_file, tls.key_file, tls.cert_file)
    # Windows may save a byte order mark, which gRPC cannot read past.
    return [
        None if file is None else Path(file).read_bytes().removeprefix(b"\xef\xbb\xbf")
        for file in files
    ]


def closed_error() -> ServerError:
    return ServerError(StatusCode.CANCELLED, "the client is closed")


class Deadline:
    """One time limit for all the steps of a call. It never changes, so threads may share it."""

    def __init__(self, timeout_s: float | None) -> None:
        self._end: float | None = None
        if timeout_s is not None:
            self._end = time.monotonic() + _checks.check_timeout("timeout_s", timeout_s)

    def remaining_s(self) -> float | None:
        """Return the time left, or None if there is no limit. Raise once the time is up."""
        if self._end is None:
            return None
        if (remaining_s := self._end - time.monotonic()) <= 0:
            raise self.error()
        return remaining_s

    def allows(self, seconds: float) -> bool:
        return self._end is None or time.monotonic() + seconds < self._end

    @staticmethod
    def error() -> ServerError:
        return ServerError(StatusCode.DEADLINE_EXCEEDED, "timeout_s passed before the call began")


class Retries:
    """Counts the tries that one call has left. Whoever makes the call owns it.

    Only UNAVAILABLE is retried, with pauses that double, and never past the deadline.
    """

    def __init__(self, count: int, deadline: Deadline) -> None:
        self._left, self._deadline, self._pause_s = count, deadline, _FIRST_PAUSE_S

    def pause_s(self, error: ServerError) -> float | None:
        """Return how long to wait before the next try, or None if there is to be none."""
        pause_s = self._pause_s * _JITTER.uniform(0.75, 1.25)
        if error.code is not StatusCode.UNAVAILABLE or not self._left:
            return None
        self._left, self._pause_s = self._left - 1, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return pause_s if self._deadline.allows(2 * pause_s) else None
