"""Choosing the device and its ops, and measuring its free memory."""

import contextlib
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from .. import memory
from ..checkpoint.half_type import half_type
from ..config import ServerConfig, StartupError
from ..memory import is_shortage, require_room
from .cores import default_threads
from .ops import Ops
from .ops.torch_ops import TorchOps

_log = logging.getLogger(__name__)

# The CPU's share is small because the server lives beside the programs that it tests.
_POOL_SHARE = {"cpu": 0.25, "cuda": 0.8}
_STACK_BYTES = 8 << 20
# torch allows one CUDA capture at a time in a process. A call that waits for the whole device, as
# `synchronize` and `empty_cache` do, spoils another thread's capture, so it takes this lock too.
CAPTURE_LOCK = threading.RLock()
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
    if device.type == "cuda":
        restrain_cudnn()
    return device


def restrain_cudnn() -> None:
    # Its attention plans anew for each shape, and each decode step has another number of keys.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # By default its convolutions round float32 to 10 bits.
    torch.backends.cudnn.allow_tf32 = False


def choose_weight_type(name: str, device: torch.device, folder: Path) -> torch.dtype | None:
    """Resolve --dtype. None means that each tensor keeps the type that the checkpoint has."""
    if name == "auto" and device.type != "cuda":
        return None
    dtype: torch.dtype = getattr(torch, half_type(folder) if name == "auto" else name)
    return dtype


def choose_ops(config: ServerConfig, device: torch.device, weight_type: torch.dtype | None) -> Ops:
    name, build = _select_ops(config, device, weight_type, logging.WARNING)
    # The native kernels have their own threads, and torch's would only take cores from them.
    torch.set_num_threads(1 if name.startswith("native") else config.threads or default_threads())
    return build()


def name_ops(config: ServerConfig, device: torch.device, weight_type: torch.dtype | None) -> str:
    """Say which ops `choose_ops` will build."""
    return _select_ops(config, device, weight_type, logging.DEBUG)[0]


def _select_ops(
    config: ServerConfig, device: torch.device, weight_type: torch.dtype | None, log_level: int
) -> tuple[str, Callable[[], Ops]]:
    if device.type == "cuda":
        available = _cuda_ops(device, weight_type, log_level)
    else:
        available = _cpu_ops(config.threads or default_threads(), log_level)
    name = next(iter(available)) if config.ops == "auto" else config.ops
    if name not in available:
        raise StartupError(f"--ops is {name}, but on {device} there is only {', '.join(available)}")
    return name, available[name]


def _cpu_ops(threads: int, log_level: int) -> dict[str, Callable[[], Ops]]:
    """Return a factory for each kind of ops that runs on this CPU, best first."""
    available: dict[str, Callable[[], Ops]] = {}
    try:
        from .ops import native
    except ImportError:
        _log.log(
            log_level, "the C kernels were not built; reinstall with a C compiler to run faster"
        )
    else:
        for instructions in native.instruction_sets():
            available[f"native-{instructions}"] = partial(native.NativeOps, instructions, threads)
    return available | {"torch": partial(TorchOps, torch.device("cpu"), torch.float32)}


def _cuda_ops(
    device: torch.device, dtype: torch.dtype | None, log_level: int
) -> dict[str, Callable[[], Ops]]:
    assert dtype is not None
    available: dict[str, Callable[[], Ops]] = {}
    try:
        from .ops.cuda import TritonOps
    except Exception as error:  # A Triton that does not suit this torch fails in many ways.
        _log.log(log_level, "the Triton kernels cannot be loaded, so CUDA runs slower: %r", error)
    else:
        available["triton"] = partial(TritonOps, device, dtype)
    return available | {"torch": partial(TorchOps, device, dtype)}


def describe(device: torch.device, weight_type: torch.dtype, ops: str) -> dict[str, str]:
    return {"device": str(device), "dtype": str(weight_type).removeprefix("torch."), "ops": ops}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
    return torch.backends.cpu.get_cpu_capability()


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make the device current. Triton and graphs launch on each thread's current device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def shortage_as_memory_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        if isinstance(error, torch.OutOfMemoryError) or is_shortage(error):
            raise MemoryError(str(error)) from None
        raise


def require_room_to_compute(size: int) -> None:
    """torch starts helpers for each new thread that computes, and ends the process if it cannot."""
    require_room(size + (torch.get_num_threads() - 1) * _STACK_BYTES)


def empty_cuda_cache() -> None:
    with CAPTURE_LOCK:
        torch.cuda.empty_cache()


def free_bytes(device: torch.device, taken: int = 0) -> int:
    """Return the memory that pools are sized from, as it will be once `taken` more is in use."""
    if device.type == "cuda":
        empty_cuda_cache()
        return max(torch.cuda.mem_get_info(device)[0] - taken, 0)
    # This guess stands where /proc is absent.
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            free = max(int(found[1]) * 1024 - taken, 0)
    for names in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # Without a limit the file says "max".
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            # `used` counts file cache, which the kernel gives back when asked.
            free = min(free, max(limit - used - taken, limit // 4))
    return free


def most_free_bytes(device: torch.device) -> int | None:
    """Return a bound that no model which fits exceeds, or None if the system does not tell."""
    most = free_bytes(device) if device.type == "cuda" else memory.available_bytes()
    return None if math.isinf(most) else max(int(most), 0)


def worker_share(device: torch.device, free: int, workers: int, weight_bytes: int) -> int:
    """Divide what is free beside the first worker's weights, once the others' have their room."""
    if device.type == "cpu":  # The host gives a pool its pages only as they fill.
        return free
    return max(free - (workers - 1) * weight_bytes, 0) // workers


def pool_budget_bytes(device: torch.device, free: int) -> int:
    return int(free * _POOL_SHARE[device.type])
