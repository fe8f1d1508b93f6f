"""An engine can be reached from this machine only."""

import contextlib
import ipaddress
import os

import psutil


def session_of(connection):
    with contextlib.suppress(ProcessLookupError):
        return connection.pid and os.getsid(connection.pid)


def test_every_socket_of_its_processes_is_on_loopback(engine):
    port = int(engine.address.rpartition(":")[2])
    sockets = psutil.net_connections("inet")
    listener = next(s for s in sockets if s.laddr.port == port and s.status == psutil.CONN_LISTEN)
    hosts = {s.laddr.ip for s in sockets if session_of(s) == session_of(listener)}
    assert all(ipaddress.ip_address(h.removeprefix("::ffff:")).is_loopback for h in hosts), hosts
