"""Many gRPC streams on a bare socket, since grpcio as the load client would be the limit."""

import socket
import struct
from collections.abc import Callable, Sequence

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
INITIAL_WINDOW_SIZE = 4
WINDOW = 2**30  # No run receives this much, so the window never needs an update.


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + body


def _opening(address: str, path: str, payloads: Sequence[bytes]) -> bytes:
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    # HPACK's plain form is a zero, then the name and the value, each after its length.
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    frames = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        _frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, WINDOW)),
        _frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", WINDOW)),
    ]
    for index, payload in enumerate(payloads):
        stream, message = 2 * index + 1, struct.pack(">BI", 0, len(payload)) + payload
        frames += [_frame(HEADERS, END_HEADERS, stream, block)]
        frames += [_frame(DATA, END_STREAM, stream, message)]
    return b"".join(frames)


def receive(
    address: str, path: str, payloads: Sequence[bytes], on_data: Callable[[int], None] | None = None
) -> list[bytearray]:
    """Make a call for each payload, all at once, and return the bytes of their replies.

    `on_data` is given a call's index whenever a frame of its replies arrives.
    """
    host, _, port = address.rpartition(":")
    replies, ended = [bytearray() for _ in payloads], set[int]()
    with socket.create_connection((host, int(port))) as sock, sock.makefile("rb", 1 << 20) as wire:
        sock.sendall(_opening(address, path, payloads))
        while len(ended) < len(payloads):
            if len(head := wire.read(9)) < 9 or head[3] == GOAWAY:
                raise ConnectionError("the server closed the connection")
            kind, flags, stream = struct.unpack_from(">BBI", head, 3)
            body = wire.read(int.from_bytes(head[:3], "big"))
            if kind == DATA:
                replies[stream // 2] += body
                if on_data:
                    on_data(stream // 2)
            elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                ended.add(stream)
            elif kind in (SETTINGS, PING) and not flags & ACK:
                sock.sendall(_frame(kind, ACK, 0, body if kind == PING else b""))
    return replies


def count_messages(reply: bytearray) -> int:
    count = offset = 0
    while offset < len(reply):
        offset += 5 + int.from_bytes(reply[offset + 1 : offset + 5], "big")
        count += 1
    return count
