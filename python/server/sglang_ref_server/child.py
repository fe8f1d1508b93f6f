"""A process for work on large inputs, which a library would not let a thread break off."""

import contextlib
import math
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from . import processes
from .backend import InputError
from .cancellation import on_cancel, stop_if_cancelled

T = TypeVar("T")

CPU_SECONDS = 60
# Rust aborts when it cannot allocate, and the kernel kills when the machine has no memory left.
_OUT_OF_MEMORY = (-signal.SIGABRT, -signal.SIGKILL)


class Child(Generic[T]):
    """Calls a function in a process of its own, which starts at the first call.

    Any thread may call it, and calls take turns. The process is killed when the caller leaves, and
    whatever ends it fails only that call. The function and its values must suit `pickle`.
    """

    def __init__(self, function: Callable[..., T], memory_bytes: int | None = None) -> None:
        """`memory_bytes` bounds what calls may take beyond the loaded function."""
        self._setup = function, memory_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], object] = lambda: None
        self._turn = threading.Lock()

    def __call__(self, *arguments: object) -> T:
        while not self._turn.acquire(timeout=0.05):
            stop_if_cancelled()
        try:
            value: T
            value, error = self._exchange(arguments)
        finally:
            self._turn.release()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # A cycle through the traceback would keep the large arguments in memory.

    def _exchange(self, arguments: tuple[object, ...]) -> Any:
        messages: list[object] = [arguments]
        if (process := self._process) is None or process.poll() is not None:
            self._end()
            process, messages = self._start(), [self._setup, arguments]
        assert process.stdin and process.stdout
        try:
            with on_cancel(process.kill):
                for message in messages:
                    _send(message, process.stdin)
                reply = pickle.load(process.stdout)
            stop_if_cancelled()  # The process may have been killed just after its reply.
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            self._end()
            stop_if_cancelled()
            raise _explain(process.returncode) from None
        except BaseException:
            self._end()
            raise
        return reply

    def _start(self) -> "subprocess.Popen[bytes]":
        try:
            process = processes.start(
                __name__,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )
        except OSError as error:
            raise MemoryError(f"cannot start a process: {error.strerror}") from None
        self._process, self._end = process, weakref.finalize(self, _kill, process)
        return process


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(OSError), process:  # This closes the pipes, and waits.
        pass


def _explain(status: int) -> Exception:
    if status == -signal.SIGPROF:
        return InputError(f"takes over {CPU_SECONDS} s to process")
    if status in _OUT_OF_MEMORY:
        return MemoryError()
    return RuntimeError(f"a child process ended with status {status}")


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def main() -> None:
    """Be the child, until the server closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the replies.
    try:
        function, memory_bytes = pickle.load(sys.stdin.buffer)
        if memory_bytes is not None:
            _limit_memory(memory_bytes)
        while True:
            _send(_answer(function, pickle.load(sys.stdin.buffer)), replies)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        os._exit(0)
    except MemoryError:
        os.abort()


def _answer(function: Callable[..., T], arguments: Any) -> tuple[T | None, Exception | None]:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return function(*arguments), None
    except InputError as error:
        return None, error
    except MemoryError:
        return None, MemoryError()
    except Exception as error:  # Not every exception survives pickling.
        return None, RuntimeError(repr(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory(more_bytes: int) -> None:
    """Only Linux tells what is in use, and counts all of the heap against the limit."""
    with contextlib.suppress(OSError):
        if used := re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if (limit := int(used[1]) * 1024 + more_bytes) < (math.inf if soft < 0 else soft):
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
