"""Drops a caller's TCP connection, which gRPC has no way to do."""

import contextlib
import os
import socket
import stat
import urllib.parse


def drop_connection(peer: str, own_port: int) -> None:
    """`peer` is as gRPC gives it: "ipv4:HOST:PORT" or "ipv6:[HOST]:PORT", percent-encoded."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    wanted = (host.strip("[]"), int(port), own_port)
    for descriptor in map(int, os.listdir("/dev/fd")):
        # Most are not connected internet sockets, and any may close meanwhile.
        with contextlib.suppress(OSError, ValueError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    their_host, their_port = copy.getpeername()[:2]
                    found = (
                        str(their_host).removeprefix("::ffff:"),
                        their_port,
                        copy.getsockname()[1],
                    )
                    if found == wanted:
                        copy.shutdown(socket.SHUT_RDWR)
