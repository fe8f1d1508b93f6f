"""Starts the processes that do the server's killable work, and makes them end with it."""

import contextlib
import importlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

# The process imports from where the server does, and not from its working folder.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import enter; enter()"
_WATCH_EVERY_S = 0.25


def start(module: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Run the module's `main` in a new process. `options` are Popen's.

    If they pass a descriptor, `main` gets its number.
    """
    numbers = ",".join(map(str, [os.getpid(), *options.get("pass_fds", ())]))
    command = [sys.executable, "-c", _PROGRAM, module, numbers, *map(os.path.abspath, sys.path)]
    # Ctrl-C begins a drain, in which the work goes on.
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)


def enter() -> None:
    """Be the new process."""
    module, (server, *descriptors) = sys.argv[1], map(int, sys.argv[2].split(","))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager signals every process.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # If the machine runs short, Linux ends this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with, args=[server], daemon=True).start()
    importlib.import_module(module).main(*descriptors)


def _end_with(server: int) -> NoReturn:
    """A server that is killed cannot tell its busy processes to stop."""
    while os.getppid() == server:
        time.sleep(_WATCH_EVERY_S)
    os._exit(0)
