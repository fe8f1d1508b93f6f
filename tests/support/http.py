"""Plain HTTP calls with the standard library, which shares no code with our client or server."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def text(self):
        return self.data.decode()

    def json(self):
        return json.loads(self.data)

    def ok(self):
        """The JSON of a reply that must have succeeded."""
        assert self.status == 200, f"{self.status}: {self.text}"
        return self.json()

    @property
    def message(self):
        """An error's message, in any of SGLang's shapes."""
        body = self.json()
        error = body.get("error") or body.get("detail") or body
        return error if isinstance(error, str) else error["message"]


@contextlib.contextmanager
def opened(server, method, path, body=None, *, key=None, headers=(), tls=None):
    """Yields the connection once the request is sent. Leaving the block closes it.

    `server` is a URL or has `http_url`. Bytes are sent as they are, and other bodies as JSON. A
    header whose value is None is left out.
    """
    url = urlsplit(getattr(server, "http_url", server))
    if url.scheme == "https":
        connection = http.client.HTTPSConnection(url.netloc, context=tls)
    else:
        connection = http.client.HTTPConnection(url.netloc)
    sent = {
        "Content-Type": None if body is None else "application/json",
        "Authorization": key and f"Bearer {key}",
        **dict(headers),
    }
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.closing(connection):
        connection.request(method, path, data, {k: v for k, v in sent.items() if v is not None})
        yield connection


def request(server, method, path, body=None, **options):
    with opened(server, method, path, body, **options) as connection:
        reply = connection.getresponse()
        return Response(reply.status, reply.headers, reply.read())


def get(server, path, **options):
    return request(server, "GET", path, **options)


def post(server, path, body=None, **options):
    return request(server, "POST", path, body, **options)


@contextlib.contextmanager
def stream(server, path, body, **options):
    """Yields an iterator over the events' JSON values, which checks that `[DONE]` ends them."""
    with opened(server, "POST", path, body, **options) as sent, sent.getresponse() as reply:
        assert reply.status == 200, f"{reply.status}: {reply.read()}"
        assert reply.headers.get_content_type() == "text/event-stream"
        yield _values(reply)


def events(server, path, body, **options):
    with stream(server, path, body, **options) as values:
        return list(values)


def _values(reply):
    while (line := reply.readline()) != b"data: [DONE]\n":
        assert line.startswith(b"data: ") and reply.readline() == b"\n", line
        yield json.loads(line.removeprefix(b"data: "))
    assert reply.read() == b"\n"
