"""Finds room for large allocations, recognises shortages, and gives free memory back."""

import contextlib
import ctypes
import errno
import math
import mmap
import re
from pathlib import Path

# gRPC, OpenMP and FBGEMM end the process if an allocation fails, so this much is left for them.
_SPARE_BYTES = 32 << 20
# Each version of cgroups has a file with the limit, and one with the bytes that cannot be evicted.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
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
    if size + _SPARE_BYTES <= available_bytes():
        with contextlib.suppress(OSError):  # This finds the limits of the process itself.
            mmap.mmap(-1, size + _SPARE_BYTES, flags=mmap.MAP_PRIVATE).close()
            return
    raise MemoryError(f"the server needs {size + _SPARE_BYTES} more bytes of memory")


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
        text = Path("/proc/meminfo").read_text()
        available, swap = _figure(text, "MemAvailable") << 10, _figure(text, "SwapFree") << 10
    for limit_file, usage_file, key in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # Without a limit the file says "max".
            limit = int(Path("/sys/fs/cgroup", limit_file).read_text())
            used = _figure(Path("/sys/fs/cgroup", usage_file).read_text(), key)
            available = min(available, limit - used)
    return available + swap


def _figure(text: str, key: str) -> int:
    if not (found := re.search(rf"(?m)^{key}:?\s+(\d+)", text)):
        raise ValueError(key)
    return int(found[1])
