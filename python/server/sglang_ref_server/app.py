"""The server's life: listen, load, serve, drain."""

import asyncio
import atexit
import contextlib
import dataclasses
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
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from .assemble import Assembler
from .config import ServerConfig, StartupError
from .front_end.access import Access, read_access
from .front_end.ignored import IgnoredFields
from .memory import return_to_system
from .rpc import handoff
from .rpc.listener import Listener, check_port
from .rpc.registry import PROTOCOLS
from .rpc.service import Ports, Service
from .worker import limits
from .worker.errors import CallError
from .worker.worker import Worker

if TYPE_CHECKING:
    from .worker.telemetry.metrics import Metrics

_log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_S = 30.0
_RETURN_MEMORY_EVERY_S = 2.0
_OPEN_FILES = 65536
_PORTS = ("port", "http_port", "metrics_port", "disaggregation_bootstrap_port")


@dataclass(frozen=True, slots=True)
class Server:
    """A worker that is being served, and where."""

    worker: Worker
    address: str
    ports: Ports
    metrics_port: int | None
    http_port: int | None


@contextlib.asynccontextmanager
async def serving(config: ServerConfig) -> AsyncIterator[list[Server]]:
    """Serve inside the block. Leaving it lets open requests finish first."""
    if config.dry_run:
        raise StartupError("--dry-run serves nothing, so only the command takes it")
    configs = worker_configs(config)
    start = partial(_start, read_access(config), Assembler(config))
    closers = [contextlib.AsyncExitStack() for _ in configs]
    try:
        yield [await start(*pair) for pair in zip(configs, closers, strict=True)]
    finally:
        await asyncio.gather(*(closer.aclose() for closer in closers))


def worker_configs(config: ServerConfig) -> list[ServerConfig]:
    configs = [_for_worker(config, number) for number in range(config.workers)]
    _check_ports(configs)
    return configs


def _check_ports(configs: Sequence[ServerConfig]) -> None:
    """Report a port that is busy, or wanted twice, before the model loads."""
    flags: dict[int, str] = {}
    for config in configs:
        is_prefill = config.disaggregation_mode == "prefill"
        for flag, port in {
            "--port": config.port,
            "--http-port": config.http_port,
            "--metrics-port": config.metrics_port if config.enable_metrics else None,
            "--disaggregation-bootstrap-port": (
                config.disaggregation_bootstrap_port if is_prefill else None
            ),
        }.items():
            if port is None:
                continue
            if port and flags.setdefault(port, flag) != flag:
                why = ", since each of the --workers takes the next" * (len(configs) > 1)
                raise StartupError(f"{flags[port]} and {flag} both need port {port}{why}")
            # The metrics' own error names the flag, which has a default.
            if flag != "--metrics-port" and not config.dry_run:
                check_port(config.host, port)


def _for_worker(config: ServerConfig, number: int) -> ServerConfig:
    ports = {name: getattr(config, name) + number for name in _PORTS if getattr(config, name)}
    if max(ports.values(), default=0) > 65535:
        raise StartupError(f"--workers {config.workers} would need a port above 65535")
    return dataclasses.replace(config, **ports)


async def _start(
    access: Access, assembler: Assembler, config: ServerConfig, closer: contextlib.AsyncExitStack
) -> Server:
    """The closer undoes these steps in reverse: health goes first, and the ports close last."""
    engine, deployment, adapters = assembler.build(config)
    main, bootstrap = _bind(config.host, config.port, access, closer), None
    if config.disaggregation_mode == "prefill":
        bootstrap = _bind(config.host, config.disaggregation_bootstrap_port, access, closer)
    protocol = PROTOCOLS[config.protocol]
    kv_transport = partial(handoff.fetch_kv, access, config.disaggregation_timeout)
    closer.push_async_callback(asyncio.to_thread, engine.stop)
    in_band = protocol.has_in_band_errors or config.http_port is not None
    worker = Worker(engine, deployment, adapters, kv_transport, has_in_band_errors=in_band)
    try:
        await worker.disk.follow_flags()
    except CallError as error:
        raise StartupError(error.message) from None
    if config.script:
        from .worker.scripting.file import read_script

        read_script(config.script, limits.SCRIPT_BYTES, worker.scripting.script.add)
    await worker.corpora.start()
    metrics = _serve_metrics(worker, closer) if config.enable_metrics else None
    ports = Ports(main.port, bootstrap.port if bootstrap else None)
    http_port = await _serve_http(worker, access, ports, metrics, closer)
    closer.push_async_callback(worker.drain, _DRAIN_TIMEOUT_S)
    await _serve(main, protocol.services(worker, ports), closer)
    if bootstrap is not None:
        await _serve(bootstrap, [handoff.service(worker)], closer)
    await worker.scripting.watch_health(main.set_health)
    return Server(worker, main.address, ports, metrics.port if metrics else None, http_port)


def _bind(host: str, port: int, access: Access, closer: contextlib.AsyncExitStack) -> Listener:
    listener = Listener(host, port, access)
    closer.push_async_callback(listener.close)
    return listener


async def _serve(
    listener: Listener, services: Sequence[Service], closer: contextlib.AsyncExitStack
) -> None:
    await listener.start(services)
    closer.push_async_callback(listener.stop_serving)


async def _serve_http(
    worker: Worker,
    access: Access,
    ports: Ports,
    metrics: "Metrics | None",
    closer: contextlib.AsyncExitStack,
) -> int | None:
    config = worker.deployment.config
    if config.http_port is None:
        return None
    from .http.listener import HttpListener
    from .http.route import Served
    from .http.routes import routes

    listener = HttpListener(config, access)
    closer.push_async_callback(listener.close)
    served = Served(
        worker, listener.port, IgnoredFields(), ports, metrics.text if metrics else None
    )
    await listener.start(routes(served))
    return listener.port


def _serve_metrics(worker: Worker, closer: contextlib.AsyncExitStack) -> "Metrics":
    from .worker.telemetry.metrics import Metrics

    worker.engine.observer = metrics = Metrics(worker.deployment, worker.load)
    closer.push_async_callback(asyncio.to_thread, metrics.close)
    return metrics


def run(config: ServerConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal aborts the requests that are draining."""
    gc.disable()  # Loading makes no garbage worth the search.
    _allow_more_open_files()
    ending = _Ending()
    atexit.register(ending.exit)  # It runs after the handlers that the server registers.
    # From Python 3.11, asyncio.run would put off Ctrl-C while the model loads.
    with contextlib.closing(_new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_run(config, ending))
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


async def _run(config: ServerConfig, ending: _Ending) -> None:
    async with serving(config) as servers:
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
        print("\n".join(map(_ready_line, servers)), flush=True)
        stops = [asyncio.create_task(worker.stopping.wait()) for worker in workers]
        await asyncio.wait(stops, return_when=asyncio.FIRST_COMPLETED)
    if any(worker.engine.crashed for worker in workers):
        raise StartupError("the engine crashed; the log above says why")


def _keep_returning_memory() -> NoReturn:
    """Each of gRPC's threads has a heap of its own, which would stay as large as it ever was."""
    while True:
        time.sleep(_RETURN_MEMORY_EVERY_S)
        return_to_system()


def _stop(workers: Sequence[Worker], at_once: bool = False) -> None:
    at_once = at_once or workers[0].stopping.is_set()
    if not at_once:
        count = sum(worker.engine.open_requests for worker in workers)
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


def _ready_line(server: Server) -> str:
    deployment = server.worker.deployment
    facts = {
        "model": deployment.served_model_name,
        **deployment.backend,
        "context_length": str(deployment.context_length),
        "max_total_tokens": str(deployment.capacity.tokens),
    }
    if deployment.config.protocol != "sglang":
        facts["protocol"] = deployment.config.protocol
    ports = {
        "http_port": server.http_port,
        "metrics_port": server.metrics_port,
        "bootstrap_port": server.ports.bootstrap,
    }
    facts |= {name: str(port) for name, port in ports.items() if port is not None}
    pairs = (
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:@+-]+', value) else json.dumps(value)}"
        for key, value in facts.items()
    )
    scheme = "grpcs" if deployment.config.tls_cert else "grpc"
    return f"ready {scheme}://{server.address} {' '.join(pairs)}"
