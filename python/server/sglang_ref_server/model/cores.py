"""How many threads to compute with."""

import contextlib
import math
import os
from pathlib import Path

# Beyond this, a step's small ops lose more to handing out work than they gain.
_MOST_BY_DEFAULT = 32


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MOST_BY_DEFAULT)
    # A container may have a CPU quota. Without one the file says "max", which is a ValueError.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        threads = min(threads, math.ceil(quota / period))
    return threads
