"""Reading the URLs that callers name: images, and weights."""

import base64
import binascii
import contextlib
import http.client
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Generator
from functools import partial
from typing import IO, Any

from ..cancellation import on_cancel, stop_if_cancelled
from . import checks, limits
from .errors import invalid, quote

_SILENCE_SECONDS = 10.0
_UNQUOTED_CHARS = 1 << 18


def check_image_url(field: str, url: str, *, allow_remote: bool) -> None:
    if is_remote(url):
        if not allow_remote:
            raise invalid(field, "only data URLs are read, unless --allow-remote-media is set")
    elif url[:5].lower() != "data:":
        raise invalid(field, f"{quote(url)} is not a data, http or https URL")


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def site_of(url: str) -> str:
    """Return the host and the port of a remote URL, as they are written."""
    return url[:1024].split("/", 3)[2].partition("?")[0].rpartition("@")[2].lower()


def read_image_url(field: str, url: str) -> bytes:
    """The URL must have passed `check_image_url`. This function blocks."""
    data = _fetch_image(field, url) if is_remote(url) else _decode(field, url)
    checks.count(field, len(data), limits.IMAGE_BYTES, "bytes in one image")
    return data


def _decode(field: str, url: str) -> bytes:
    header, _, body = url.partition(",")
    data, start = bytearray(), 0
    while start < len(body):  # Unquoting all at once takes a hundred bytes for each escape.
        stop_if_cancelled()
        end = start + _UNQUOTED_CHARS
        if (escape := body.find("%", end - 2, end)) != -1:
            end = escape
        data += urllib.parse.unquote_to_bytes(body[start:end])
        start = end
    if not header.lower().endswith(";base64"):
        return bytes(data)
    try:
        data += b"=="  # The text may lack its padding, or be wrapped into lines.
        return base64.b64decode(data, altchars=b"-_")
    except binascii.Error as error:
        raise invalid(field, f"a data URL is not valid base64: {error}") from None


def _fetch_image(field: str, url: str) -> bytes:
    data = bytearray()
    with contextlib.closing(fetch(field, url, limits.IMAGE_FETCH_SECONDS)) as pieces:
        while len(data) <= limits.IMAGE_BYTES and (piece := next(pieces, None)):
            data += piece
    return bytes(data)


def fetch(field: str, url: str, timeout_s: float) -> Generator[bytes, None, None]:
    """The time covers redirects and headers too. A wait ends at once if the caller leaves."""
    line = _Line()
    # The opener is built by hand, since the default one would follow a redirect to FTP.
    opener = urllib.request.OpenerDirector()
    for name in ("HTTPDefaultErrorHandler", "UnknownHandler", "HTTPErrorProcessor"):
        opener.add_handler(getattr(urllib.request, name)())
    opener.add_handler(_Redirects())
    opener.add_handler(_Connector(line))
    timer = threading.Timer(timeout_s, line.cut)
    timer.daemon = True
    timer.start()
    try:
        with on_cancel(line.cut), opener.open(url, timeout=_SILENCE_SECONDS) as reply:
            while not line.is_cut and (piece := reply.read1(1 << 20)):
                yield piece
            if line.is_cut or reply.length:
                raise ConnectionError("the reply broke off")
    except (OSError, ValueError, http.client.HTTPException) as error:
        stop_if_cancelled()
        cause = f"it took over {timeout_s:g} s" if line.is_cut else str(error)
        raise invalid(field, f"cannot fetch {quote(url)}: {quote(cause)}") from None
    finally:
        timer.cancel()
        line.close()


class _Line:
    """The socket that one download is using. Another thread may cut it, to end any wait on it."""

    def __init__(self) -> None:
        self.is_cut = False
        self._handle: socket.socket | None = None  # It is a copy, since TLS takes the original.
        self._lock = threading.Lock()

    def connect(self, host: str, port: int) -> socket.socket:
        failure = OSError("the host has no address")
        for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            self.close()
            with contextlib.ExitStack() as on_failure:
                try:
                    connection = on_failure.enter_context(socket.socket(family, kind))
                    connection.settimeout(_SILENCE_SECONDS)
                    with self._lock:
                        if self.is_cut:
                            raise ConnectionAbortedError
                        self._handle = connection.dup()
                    connection.connect(address)
                except OSError as error:
                    failure = error
                else:
                    on_failure.pop_all()
                    return connection
        raise failure

    def cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_cut = True
            if self._handle is not None:
                self._handle.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            if self._handle is not None:
                self._handle.close()
            self._handle = None


class _Http(http.client.HTTPConnection):
    line: _Line

    def connect(self) -> None:
        self.sock = self.line.connect(self.host, self.port)


class _Https(http.client.HTTPSConnection, _Http):
    """Adds TLS to the socket that `_Http` connects."""


class _Connector(urllib.request.AbstractHTTPHandler):
    def __init__(self, line: _Line) -> None:
        super().__init__()
        self.http_request = self.https_request = self.do_request_
        self.http_open = partial(self.do_open, partial(_connection, _Http, line))
        self.https_open = partial(self.do_open, partial(_connection, _Https, line))


def _connection(kind: type[_Http], line: _Line, host: str, **options: Any) -> _Http:
    connection = kind(host, **options)
    connection.line = line
    return connection


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(
        self, request: urllib.request.Request, reply: IO[bytes], *rest: Any
    ) -> urllib.request.Request | None:
        reply.close()  # The base class would read the redirect's body, however long it is.
        return super().redirect_request(request, reply, *rest)
