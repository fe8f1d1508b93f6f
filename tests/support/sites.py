"""A web server on loopback that can be as slow as a test needs."""

import contextlib
import http.server
import threading
import time
from types import SimpleNamespace

_OK = b"HTTP/1.1 200 OK\r\n"
# Each of these paths sends its first part, and then repeats its second for ever.
ENDLESS = {
    "/silent": (b"", b""),
    "/headers": (_OK + b"Slow: ", b"a"),
    "/body": (_OK + b"\r\n", b"a"),
    "/continue": (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    "/redirect-to-body": (b"HTTP/1.1 302 Found\r\nLocation: /body\r\n\r\n", b"a"),
    "/redirect-to-file": (b"HTTP/1.1 302 Found\r\nLocation: /file\r\n\r\n", b"a"),
}


@contextlib.contextmanager
def site(file=b"", missing_bytes=0, tls=None):
    """Serves `file` at any other path. `open` lists the endless replies that are still read."""
    state = SimpleNamespace(open=[], asked=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            with contextlib.suppress(OSError):
                if self.path in ENDLESS:
                    self.trickle(*ENDLESS[self.path])
                else:
                    length = b"Content-Length: %d\r\n\r\n" % (len(file) + missing_bytes)
                    self.wfile.write(_OK + length + file)

        def trickle(self, first, again):
            state.open.append(self.path)
            try:
                self.wfile.write(first)
                while again:
                    self.wfile.write(again)
                    time.sleep(0.005)
                self.rfile.read()
            finally:
                state.open.remove(self.path)

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        state.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            server.shutdown()
