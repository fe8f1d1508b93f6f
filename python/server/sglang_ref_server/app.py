"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import dataclasses
import gc
import json
import logging
import os
import re
import signal
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .assemble import Assembler
from .config import ServerConfig, StartupError
from .rpc.access import Access, read_access
from .rpc.listener import Listener, check_port
from .rpc.registry import services_for
from .worker import limits
from .worker.disaggregation import Handoff
from .worker.engine_client import Worker
from .worker.scripting import Interceptor
from .worker.worker import Site

_log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_S = 30.0
_PORTS = ("port", "metrics_port", "disaggregation_bootstrap_port")


@dataclass(frozen=True, slots=True)
class Server:
    address: str
    site: Site
    metrics_port: int | None


@contextlib.asynccontextmanager
async def serving(config: ServerConfig) -> AsyncIterator[list[Server]]:
    """Serve inside the block. Leaving it lets open requests finish first."""
    configs = [_for_worker(config, number) for number in range(config.workers)]
    for each in configs:  # Before the slow part.
        check_port(each.host, each.port)
        if each.disaggregation_mode == "prefill":
            check_port(each.host, each.disaggregation_bootstrap_port)
    start = partial(_start, read_access(config), Assembler(config))
    closers = [contextlib.AsyncExitStack() for _ in configs]
    try:
        yield [await start(*pair) for pair in zip(configs, closers, strict=True)]
    finally:
        await asyncio.gather(*(closer.aclose() for closer in closers))


def _for_worker(config: ServerConfig, number: int) -> ServerConfig:
    ports = {name: getattr(config, name) + number for name in _PORTS if getattr(config, name)}
    if max(ports.values(), default=0) > 65535:
        raise StartupError(f"--workers {config.workers} would need a port above 65535")
    return dataclasses.replace(config, **ports)


async def _start(
    access: Access, assembler: Assembler, config: ServerConfig, closer: contextlib.AsyncExitStack
) -> Server:
    engine, deployment = assembler.build(config)
    listeners = [listener := Listener(config.host, config.port, access)]
    if config.disaggregation_mode == "prefill":
        listeners.append(Listener(config.host, config.disaggregation_bootstrap_port, access))
    for each in listeners:
        closer.push_async_callback(each.close)
    waiting_room = config.max_queued_requests + config.max_running_requests
    worker = Worker(engine, config.random_seed, waiting_room)
    closer.push_async_callback(worker.stop)
    handoff = Handoff(worker, deployment, access, listeners[1].port if listeners[1:] else None)
    site = Site(worker, deployment, handoff, Interceptor(deployment, listener), listener.port)
    if config.script:
        from .worker.scripting.file import read_script

        read_script(config.script, limits.SCRIPT_BYTES, site.stage.script.add)
    metrics = None
    if config.enable_metrics:
        from .worker.telemetry.metrics import Metrics

        worker.observer = metrics = Metrics(worker, deployment)
        closer.push_async_callback(asyncio.to_thread, metrics.close)
    closer.push_async_callback(site.drain, _DRAIN_TIMEOUT_S)
    for each, services in zip(
        listeners, (services_for(site), [handoff.rooms.service()]), strict=False
    ):
        await each.start(services)
        closer.push_async_callback(each.stop_serving)
    await site.stage.follow(site.stage.script)
    return Server(listener.address, site, metrics.port if metrics else None)


def run(config: ServerConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal aborts the requests that are draining."""
    gc.disable()  # Loading makes no garbage worth the search.
    # Not asyncio.run: from Python 3.11 it would hold back Ctrl-C while the model loads.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_run(config))


async def _run(config: ServerConfig) -> None:
    async with serving(config) as servers:
        gc.freeze()  # Or each full collection would stall all streams to walk torch's objects.
        gc.enable()
        sites, loop = [server.site for server in servers], asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, _stop, sites)
        if config.stop_on_stdin_close:
            _when_stdin_closes(lambda: loop.call_soon_threadsafe(_stop, sites, True))
        print("\n".join(map(_ready_line, servers)), flush=True)
        stops = [asyncio.create_task(site.worker.stopping.wait()) for site in sites]
        await asyncio.wait(stops, return_when=asyncio.FIRST_COMPLETED)
    if any(site.worker.crashed for site in sites):
        raise StartupError("the engine crashed; the log above says why")


def _stop(sites: Sequence[Site], at_once: bool = False) -> None:
    at_once = at_once or sites[0].worker.stopping.is_set()
    if not at_once:
        count = sum(site.worker.open_requests for site in sites)
        _log.info("draining %d requests; signal again to abort them", count)
    for site in sites:
        site.worker.stopping.set()
        if at_once:
            site.cut_drain_short()


def _when_stdin_closes(action: Callable[[], object]) -> None:
    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has ended already.
            action()

    threading.Thread(target=watch, name="stdin", daemon=True).start()


def _ready_line(server: Server) -> str:
    deployment = server.site.deployment
    facts = {
        "model": deployment.served_model_name,
        **deployment.backend,
        "context_length": str(deployment.context_length),
        "max_total_tokens": str(deployment.capacity.tokens),
    }
    if deployment.config.protocol != "sglang":
        facts["protocol"] = deployment.config.protocol
    ports = {"metrics_port": server.metrics_port, "bootstrap_port": server.site.handoff.port}
    facts |= {name: str(port) for name, port in ports.items() if port is not None}
    pairs = (
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:@+-]+', value) else json.dumps(value)}"
        for key, value in facts.items()
    )
    scheme = "grpcs" if deployment.config.tls_cert else "grpc"
    return f"ready {scheme}://{server.address} {' '.join(pairs)}"
