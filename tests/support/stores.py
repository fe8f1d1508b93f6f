"""Keeps a trainer's rendezvous on loopback."""

import contextlib
import socket

import torch.distributed as dist


@contextlib.contextmanager
def master_port():
    """Yields a port for `tcp://127.0.0.1:PORT`, where this process is to be rank 0.

    By itself, torch's store would listen on every interface. It shares one that is already open.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield store.port
