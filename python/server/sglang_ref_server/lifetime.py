"""The life of the server's process: its event loop, its ready lines, its signals and its end."""

import asyncio
import atexit
import contextlib
import gc
import json
import logging
import os
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeAlias

from .config import ServerConfig, StartupError
from .memory import return_to_system

_log = logging.getLogger(__name__)
DRAIN_TIMEOUT_S = 30.0
_RETURN_MEMORY_EVERY_S = 2.0
_OPEN_FILES = 65536


class Drainable(Protocol):
    """A worker, or the player of a recording."""

    @property
    def stopping(self) -> asyncio.Event: ...
    @property
    def open_requests(self) -> int: ...
    @property
    def crashed(self) -> bool: ...
    def cut_drain_short(self) -> None: ...


class Served(Protocol):
    """Such a worker on its port, with the facts for its ready line."""

    @property
    def worker(self) -> Drainable: ...
    @property
    def address(self) -> str: ...
    @property
    def facts(self) -> Mapping[str, str]: ...


# Leaving this block drains the workers.
Serving: TypeAlias = contextlib.AbstractAsyncContextManager[Sequence[Served]]


def run(config: ServerConfig, serving: Serving) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal aborts the requests that are draining."""
    gc.disable()  # Loading makes no garbage worth the search.
    _allow_more_open_files()
    ending = _Ending()
    atexit.register(ending.exit)  # It runs after the handlers that the server registers.
    # From Python 3.11, asyncio.run would put off Ctrl-C while the model loads.
    with contextlib.closing(_new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_run(config, serving, ending))
    ending.status = 0


def _allow_more_open_files() -> None:
    """The usual soft limit is 1,024, and uvloop resets each connection beyond it without a word."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # macOS may allow less than its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _new_event_loop() -> asyncio.AbstractEventLoop:
    """gRPC makes the loop go round once for each write, which uvloop does far more cheaply."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    # libuv aborts the process when it closes a descriptor that has a standard stream's number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    return uvloop.new_event_loop()


@dataclass(slots=True)
class _Ending:
    """Ends a process that has served, without tearing down the interpreter.

    A thread may still be in a library with abandoned work. The teardown would kill it there, which
    torch answers by aborting the process.
    """

    status: int | None = None

    def exit(self) -> None:
        if self.status is not None:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            os._exit(self.status)


async def _run(config: ServerConfig, serving: Serving, ending: _Ending) -> None:
    async with serving as servers:
        ending.status = 1  # This stands unless `run` returns.
        # Each full collection would otherwise stall all streams to walk torch's objects.
        gc.freeze()
        gc.enable()
        threading.Thread(target=_keep_returning_memory, name="memory", daemon=True).start()
        workers, loop = [server.worker for server in servers], asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, _stop, workers)
        if config.stop_on_stdin_close:
            _when_stdin_closes(lambda: loop.call_soon_threadsafe(_stop, workers, True))
        print("\n".join(_ready_line(config, server) for server in servers), flush=True)
        stops = [asyncio.create_task(worker.stopping.wait()) for worker in workers]
        await asyncio.wait(stops, return_when=asyncio.FIRST_COMPLETED)
    if any(worker.crashed for worker in workers):
        raise StartupError("the engine crashed; the log above says why")


def _keep_returning_memory() -> NoReturn:
    """Each of gRPC's threads has a heap of its own, which would stay as large as it ever was."""
    while True:
        time.sleep(_RETURN_MEMORY_EVERY_S)
        return_to_system()


def _stop(workers: Sequence[Drainable], at_once: bool = False) -> None:
    at_once = at_once or workers[0].stopping.is_set()
    if not at_once:
        count = sum(worker.open_requests for worker in workers)
        _log.info("draining %d requests; signal again to abort them", count)
    for worker in workers:
        worker.stopping.set()
        if at_once:
            worker.cut_drain_short()


def _when_stdin_closes(action: Callable[[], object]) -> None:
    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has ended already.
            action()

    threading.Thread(target=watch, name="stdin", daemon=True).start()


def _ready_line(config: ServerConfig, server: Served) -> str:
    pairs = (
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:@+-]+', value) else json.dumps(value)}"
        for key, value in server.facts.items()
    )
    return f"ready {'grpcs' if config.tls_cert else 'grpc'}://{server.address} {' '.join(pairs)}"
