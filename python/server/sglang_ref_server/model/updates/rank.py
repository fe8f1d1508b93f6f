"""The process that is the server's rank in a trainer's torch.distributed group.

It reads a line of JSON from standard input for its options, and then one for each list of tensors
to receive. It answers on a socket: a `Report` for the join, and a report and the bytes for each
tensor. It ends after a failure, and as soon as its input does.
"""

import ipaddress
import json
import math
import os
import queue
import socket
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from ...backend import GroupOptions
from ...memory import is_shortage
from ..transfer import as_raw
from .broadcast import REPORT, Outcome

_dist: Any = torch.distributed


def main(descriptor: int) -> None:
    lines: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_read_input, args=(lines,), daemon=True).start()
    server = socket.socket(fileno=descriptor)
    try:
        device_name, options = json.loads(lines.get())
        group = _join(GroupOptions(**options), device := torch.device(device_name))
        server.sendall(REPORT.pack(Outcome.DONE, b""))
        while True:
            specs, is_flat = json.loads(lines.get())
            tensors = [(getattr(torch, dtype), math.prod(shape)) for dtype, shape in specs]
            if is_flat:
                _relay(group, device, server, torch.uint8, tensors)
            else:
                for dtype, count in tensors:
                    _relay(group, device, server, dtype, [(dtype, count)])
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = first_line.rpartition("] ")[2]  # This drops the place in torch's source.
        outcome = Outcome.NO_MEMORY if is_shortage(error) else Outcome.FAILED
        server.sendall(REPORT.pack(outcome, reason.encode(errors="replace")))
    finally:
        os._exit(1)  # A group's destructor may wait for its peers.


def _read_input(lines: "queue.Queue[str]") -> None:
    for line in sys.stdin:
        lines.put(line)
    os._exit(0)


def _join(options: GroupOptions, device: torch.device) -> Any:
    """The group is built from torch's parts, so that it can have the name of a trainer's second."""
    timeout, ranks = timedelta(seconds=options.timeout_s), (options.rank, options.world_size)
    store = _dist.TCPStore(options.host, options.port, options.world_size, False, timeout)
    # The trainer's torch.distributed calls put their keys under these prefixes.
    named = [options.name, f"{options.name}/"] if options.name else ["default_pg", "0/"]
    for prefix in (*named, f"{device.type}/"):
        store = _dist.PrefixStore(prefix, store)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        # By default NCCL's `wait` returns at once, and a timeout ends the process with no report.
        os.environ.update(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
        return _dist.ProcessGroupNCCL(store, *ranks, timeout)
    settings = _dist.ProcessGroupGloo._Options()
    settings._timeout, settings._devices = timeout, [_gloo_device(options.host)]
    return _dist.ProcessGroupGloo(store, *ranks, settings)


def _gloo_device(master: str) -> Any:
    """Choose where gloo listens. If the trainer is on loopback, gloo listens nowhere else."""
    address = "127.0.0.1" if master == "localhost" else master
    try:
        if ipaddress.ip_address(address).is_loopback:
            return _dist.ProcessGroupGloo.create_device(hostname=address)
    except ValueError:
        pass
    return _dist.ProcessGroupGloo.create_default_device()


def _relay(
    group: Any,
    device: torch.device,
    server: socket.socket,
    sent_as: torch.dtype,
    tensors: list[tuple[torch.dtype, int]],
) -> None:
    """Receive one broadcast, and pass on the tensors in it, whose types and lengths are given."""
    sizes = [dtype.itemsize * count for dtype, count in tensors]
    landing = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    # gloo accepts a broadcast that is too short. All ones are NaN in every float type, so staging
    # then refuses the last tensor.
    landing[-tensors[-1][0].itemsize :].fill_(0xFF)
    group.broadcast(landing.view(sent_as), 0).wait()
    for part in landing.split_with_sizes(sizes):
        data = as_raw(part).data
        server.sendall(REPORT.pack(Outcome.DONE, b""))
        server.sendall(data)
