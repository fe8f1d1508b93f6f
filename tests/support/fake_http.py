"""A scripted HTTP server from the standard library, for the client's tests."""

import contextlib
import json
import queue
import socket
import socketserver
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from tests.support.fake_scheduler import WAIT_S


def frame(ids, finish=None, *, total=None, text="", **meta):
    """A reply to /generate. It is cumulative unless `total` says otherwise."""
    counts = {"prompt_tokens": 3, "completion_tokens": len(ids) if total is None else total}
    reason = {"type": finish} if isinstance(finish, str) else finish
    return {"text": text, "output_ids": ids, "meta_info": counts | {"finish_reason": reason} | meta}


def _bytes(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict
    body: object
    port: int


class Exchange(BaseHTTPRequestHandler):
    """What a route's function gets: `body`, and the means to answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.body = json.loads(data) if data else None
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.received.append(Received(self.path, headers, self.body, self.client_address[1]))
        answer = self.server.routes.get(self.path.partition("?")[0])
        if callable(answer):
            answer(self)
        elif answer is None:
            self.reply({"detail": "Not Found"}, 404)
        else:
            self.reply(answer)

    do_GET = do_POST

    def reply(self, value, status=200, **headers):
        self._begin(status, {"content-length": len(data := _bytes(value))} | headers)
        self.wfile.write(data)

    def begin_stream(self):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})

    def write(self, piece):
        """An empty piece ends the stream."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def event(self, value):
        self.write(b"data: %s\n\n" % _bytes(value))

    def frames(self, *values):
        """Answers as the request asked: with all as a stream, or with the last alone."""
        if not self.body["stream"]:
            return self.reply(values[-1])
        self.begin_stream()
        for value in (*values, b"[DONE]"):
            self.event(value)
        self.write(b"")

    def hold(self):
        """Waits until the client closes the connection, and tells the server's queues of both."""
        self.server.held.put(self.body)
        self.connection.settimeout(WAIT_S)
        with contextlib.suppress(ConnectionError):
            self.rfile.read(1)
        self.server.left.put(self.body)
        self.close_connection = True

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


class FakeHttp(socketserver.ThreadingTCPServer):
    """`routes` maps a path to its JSON, or to a function of the `Exchange`."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, routes=(), tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.routes, self.received = dict(routes), []
        self.held, self.left = queue.SimpleQueue(), queue.SimpleQueue()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def bodies(self, path):
        return [each.body for each in self.received if each.path == path]

    def handle_error(self, request, client_address):
        """A client that leaves is no fault, and any other fault shows in its test."""
        with contextlib.suppress(OSError):
            request.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
