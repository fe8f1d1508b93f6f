"""Finds room for large allocations, recognises shortages, and gives free memory back."""

import contextlib
import ctypes
import errno
import math
import mmap
import re
import resource
from pathlib import Path

# gRPC, OpenMP and FBGEMM end the process if an allocation fails, so this much is left for them.
_SPARE_BYTES = 32 << 20
_PROC, _CGROUP_ROOT = Path("/proc"), Path("/sys/fs/cgroup")
# Each version of cgroups has its controller, its limit's file, and its key for unevictable bytes.
_CGROUPS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
_NO_LIMIT = 1 << 62  # The first version writes a number above this for a group without one.
# Most of the libraries under torch have no exception class for a shortage.
_SHORTAGE = re.compile(
    r"(?i)(can't|cannot|could not) allocate memory|out of memory|bad_alloc|alloc_failed"
    r"|can't start new thread"
)


def require_room(size: int) -> None:
    """Raise MemoryError unless `size` more bytes fit.

    Linux grants more memory than it has, and kills a process that goes on to use it. So work whose
    size a caller chooses asks here first.
    """
    if size + _SPARE_BYTES <= min(available_bytes(), _left_under_own_limits()):
        # A system that does not overcommit refuses this. It leaves the spare bytes alone, since
        # other threads go on allocating meanwhile.
        with contextlib.suppress(OSError):
            mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE).close()
            return
    raise MemoryError(f"the server needs {size + _SPARE_BYTES} more bytes of memory")


def _left_under_own_limits() -> float:
    left = math.inf
    for kind, key in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError, ValueError):
                used = _figure((_PROC / "self/status").read_text(), key) << 10
                left = min(left, limit - used)
    return left


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        return bool(_SHORTAGE.search(str(error)))
    return isinstance(error, MemoryError)


def return_to_system() -> None:
    """Give back the pages that the allocator keeps although all their contents were freed."""
    # Only glibc has malloc_trim, and only glibc needs it.
    with contextlib.suppress(AttributeError, OSError, MemoryError):
        ctypes.CDLL(None).malloc_trim(0)


def available_bytes() -> float:
    """Estimate generously, since a wrong refusal would turn away work that fits."""
    available, swap = math.inf, 0
    with contextlib.suppress(OSError, ValueError):
        text = (_PROC / "meminfo").read_text()
        available, swap = _figure(text, "MemAvailable") << 10, _figure(text, "SwapFree") << 10
    for controller, limit_file, key in _CGROUPS:
        for group in _own_groups(controller):
            with contextlib.suppress(OSError, ValueError):  # Without a limit the file says "max".
                if (limit := int((group / limit_file).read_text())) < _NO_LIMIT:
                    used = _figure((group / "memory.stat").read_text(), key)
                    available = min(available, limit - used)
    return available + swap


def _own_groups(controller: str) -> list[Path]:
    """List the process's cgroup and those above it. In a container only the top may exist."""
    own = Path()
    with contextlib.suppress(OSError, ValueError):
        if found := re.search(rf"(?m)^\d+:{controller}:/(.*)", (_PROC / "self/cgroup").read_text()):
            own = Path(found[1])
    return [_CGROUP_ROOT / controller / each for each in (own, *own.parents)]


def _figure(text: str, key: str) -> int:
    if not (found := re.search(rf"(?m)^{key}:?\s+(\d+)", text)):
        raise ValueError(key)
    return int(found[1])
