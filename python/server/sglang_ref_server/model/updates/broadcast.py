"""A rank in a trainer's torch.distributed group, which only receives.

The group is built from torch's parts, because init_process_group allows only one in a process.
"""

import contextlib
import ipaddress
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from ...backend import GroupOptions, PeerError, RawTensor
from ..transfer import as_tensor

_dist: Any = torch.distributed


class Group:
    """The `Receiver` for one group. Joining and receiving block, so they run beside the engine."""

    def __init__(self, options: GroupOptions, device: torch.device) -> None:
        self._device, timeout = device, timedelta(seconds=options.timeout_s)
        ranks = options.rank, options.world_size
        try:
            store = _dist.TCPStore(options.host, options.port, options.world_size, False, timeout)
            # The trainer's torch.distributed calls put their keys under these prefixes.
            named = [options.name, f"{options.name}/"] if options.name else ["default_pg", "0/"]
            for prefix in (*named, f"{device.type}/"):
                store = _dist.PrefixStore(prefix, store)
            if device.type == "cuda":
                self._group = _dist.ProcessGroupNCCL(store, *ranks, timeout)
            else:
                settings = _dist.ProcessGroupGloo._Options()
                settings._timeout, settings._devices = timeout, [_gloo_device(options.host)]
                self._group = _dist.ProcessGroupGloo(store, *ranks, settings)
        except RuntimeError as error:
            raise PeerError(_reason(error)) from None

    def receive(self, tensors: Mapping[str, RawTensor]) -> None:
        try:
            for raw in tensors.values():
                host = as_tensor(raw)
                landing = (
                    host
                    if host.device == self._device
                    else torch.empty_like(host, device=self._device)
                )
                self._group.broadcast(landing, 0).wait()
                host.copy_(landing)
        except RuntimeError as error:
            raise PeerError(_reason(error)) from None

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # The group may have failed already.
            self._group.abort()


def _gloo_device(master: str) -> Any:
    """Choose where gloo listens. If the trainer is on loopback, gloo listens nowhere else."""
    address = "127.0.0.1" if master == "localhost" else master
    try:
        if ipaddress.ip_address(address).is_loopback:
            return _dist.ProcessGroupGloo.create_device(hostname=address)
    except ValueError:
        pass
    return _dist.ProcessGroupGloo.create_default_device()


def _reason(error: RuntimeError) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.rpartition("] ")[2][:300]  # This drops the place in torch's source.
