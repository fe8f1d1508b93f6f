"""Choosing the device and its ops, and measuring its free memory."""

import contextlib
import os
import re
from pathlib import Path

import torch

from ..config import ServerConfig, StartupError
from .ops import Ops
from .ops.torch_ops import TorchOps

# The CPU's share is small because the server lives beside the programs that it tests.
_POOL_SHARE = {"cpu": 0.25, "cuda": 0.8}
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device is {name}, but torch sees {count} CUDA devices")
    return device


def choose_weight_type(name: str, device: torch.device) -> torch.dtype | None:
    """None keeps each tensor in the type that the checkpoint has."""
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" else None
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def choose_ops(config: ServerConfig, device: torch.device, weight_type: torch.dtype | None) -> Ops:
    if device.type == "cuda":
        assert weight_type is not None
        return TorchOps(device, weight_type)
    return TorchOps(device, torch.float32)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2  # Where /proc is absent.
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = int(found[1]) * 1024
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            # `used` counts file cache, which the kernel gives back when asked.
            free = min(free, max(limit - used, limit // 4))
    return free


def pool_budget_bytes(device: torch.device) -> int:
    return int(free_bytes(device) * _POOL_SHARE[device.type])
