"""One HTTP request, which is read and cancelled as a gRPC call is."""

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Generator, Iterable, Iterator
from urllib.parse import urlsplit

from grpc import StatusCode

from sglang_scheduler._transport import HttpTarget

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.UNIMPLEMENTED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    502: StatusCode.UNAVAILABLE,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_ERROR_BYTES = 1 << 16


class HttpStream:
    """Sends its request when it is made, on a connection of its own, and yields the messages.

    One thread reads it, and any may cancel it. The first reason for its end is the one that stays.
    """

    def __init__(
        self,
        target: HttpTarget,
        path: str,
        body: bytes | None,
        headers: Iterable[tuple[str, str]],
        timeout_s: float,
        max_bytes: int,
    ) -> None:
        self._endings: list[tuple[StatusCode, str]] = []
        self._socket: socket.socket | None = None
        self._connection = _connection(target, timeout_s)
        self._messages = self._read(max_bytes)
        self._timer = threading.Timer(timeout_s, self._end, (StatusCode.DEADLINE_EXCEEDED, ""))
        self._timer.daemon = True
        self._timer.start()
        with self._ending_on_errors():
            self._connection.connect()
            # The connection may hand its socket to the response, so a cancel needs its own.
            plain = self._connection.sock
            self._socket = socket.fromfd(plain.fileno(), plain.family, plain.type)
            sent = dict(headers) | ({} if body is None else {"Content-Type": "application/json"})
            # A server may refuse a long body before it has all been sent, and its answer counts.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                method = "GET" if body is None else "POST"
                self._connection.request(method, urlsplit(target.url).path + path, body, sent)

    def __next__(self) -> bytes:
        if not self._endings:
            with self._ending_on_errors():
                if (message := next(self._messages, None)) is not None and not self._endings:
                    return message
        self._end(StatusCode.OK, "")
        self._messages.close()
        self._connection.close()
        raise StopIteration

    def cancel(self) -> None:
        self._end(StatusCode.CANCELLED, "")

    def code(self) -> StatusCode:
        return self._endings[0][0]

    def details(self) -> str:
        return self._endings[0][1]

    def _end(self, code: StatusCode, details: str) -> None:
        self._endings.append((code, details))
        self._timer.cancel()
        if self._socket is not None:
            with contextlib.suppress(OSError), self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self._end(StatusCode.DEADLINE_EXCEEDED, "")
        except (OSError, http.client.HTTPException) as error:
            self._end(StatusCode.UNAVAILABLE, f"{type(error).__name__}: {error}")

    def _read(self, max_bytes: int) -> Generator[bytes, None, None]:
        with self._connection.getresponse() as response:
            if response.status != 200:
                text = response.read(_ERROR_BYTES).decode(errors="replace")
                code = _CODES.get(response.status, StatusCode.UNKNOWN)
                self._end(code, f"(HTTP {response.status}) {text}")
            elif response.headers.get_content_type() != "text/event-stream":
                yield response.read(max_bytes + 1)
            else:
                for data in _events(response, max_bytes):
                    if data == b"[DONE]":
                        return
                    yield data
                self._end(StatusCode.INTERNAL, "the stream ended without [DONE]")


def _events(response: http.client.HTTPResponse, max_bytes: int) -> Iterator[bytes]:
    """Yield the data of each server-sent event. One that is too long is cut short."""
    data = bytearray()
    while line := response.readline(max_bytes + 1):
        if line.startswith(b"data:"):
            data += line[5:].removeprefix(b" ")
        if data and (not line.strip() or len(data) > max_bytes):
            yield bytes(data).rstrip(b"\r\n")
            data.clear()


def _connection(target: HttpTarget, timeout_s: float) -> http.client.HTTPConnection:
    address = urlsplit(target.url).netloc
    if (tls := target.tls) is None:
        return http.client.HTTPConnection(address, timeout=timeout_s)
    context = ssl.create_default_context(cafile=tls.ca_file)
    if tls.cert_file is not None:
        context.load_cert_chain(tls.cert_file, tls.key_file)
    return http.client.HTTPSConnection(address, timeout=timeout_s, context=context)
