"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import gc
import json
import logging
import re
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

from .assemble import assemble
from .config import ServerConfig, StartupError
from .deployment import Deployment
from .rpc.handoff import Handoff
from .rpc.listener import Listener, check_port
from .rpc.protocols import service_for
from .rpc.site import Site
from .rpc.worker import Worker

_log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_S = 30.0


@dataclass(frozen=True, slots=True)
class Server:
    address: str
    deployment: Deployment
    worker: Worker
    metrics_port: int | None
    bootstrap_port: int | None


@contextlib.asynccontextmanager
async def serving(config: ServerConfig) -> AsyncIterator[Server]:
    """Serve inside the block. Leaving it lets open requests finish first."""
    is_prefill = config.disaggregation_mode == "prefill"
    for port in (config.port, *[config.disaggregation_bootstrap_port] * is_prefill):
        check_port(config.host, port)  # Before the slow part.
    engine, deployment = assemble(config)
    worker = Worker(
        engine, config.random_seed, config.max_queued_requests + config.max_running_requests
    )
    listeners: list[Listener] = []
    metrics = None
    try:
        handoff = Handoff(worker, deployment)
        listeners.append(listener := Listener(config.host, config.port))
        if is_prefill:
            listeners.append(Listener(config.host, config.disaggregation_bootstrap_port))
            handoff.port = listeners[-1].port
            await listeners[-1].start(handoff.rooms.service())
        if config.enable_metrics:
            from .rpc.metrics import Metrics

            worker.observer = metrics = Metrics(worker, deployment)
        await listener.start(service_for(Site(worker, deployment, handoff, listener.port)))
        ports = metrics.port if metrics else None, handoff.port
        yield Server(listener.address, deployment, worker, *ports)
    finally:
        for listener in listeners:
            await listener.stop_serving()
        await worker.drain(_DRAIN_TIMEOUT_S)
        for listener in listeners:
            await listener.close()
        if metrics:
            await asyncio.to_thread(metrics.close)


def run(config: ServerConfig) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal aborts the requests that are draining."""
    gc.disable()  # Loading makes no garbage worth the search.
    # Not asyncio.run: from Python 3.11 it would hold back Ctrl-C while the model loads.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_run(config))


async def _run(config: ServerConfig) -> None:
    async with serving(config) as server:
        gc.freeze()  # Or each full collection would stall all streams to walk torch's objects.
        gc.enable()
        worker = server.worker

        def on_signal() -> None:
            if worker.stopping.is_set():
                worker.abort_all()
            else:
                _log.info("draining %d requests; signal again to abort them", worker.open_requests)
                worker.stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        print(_ready_line(server), flush=True)
        await worker.stopping.wait()
    if worker.crashed:
        raise StartupError("the engine crashed; the log above says why")


def _ready_line(server: Server) -> str:
    deployment = server.deployment
    facts = {
        "model": deployment.served_model_name,
        **deployment.backend,
        "context_length": str(deployment.context_length),
        "max_total_tokens": str(deployment.capacity.tokens),
    }
    if deployment.config.protocol != "sglang":
        facts["protocol"] = deployment.config.protocol
    ports = {"metrics_port": server.metrics_port, "bootstrap_port": server.bootstrap_port}
    facts |= {name: str(port) for name, port in ports.items() if port is not None}
    pairs = (
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:@+-]+', value) else json.dumps(value)}"
        for key, value in facts.items()
    )
    return f"ready grpc://{server.address} {' '.join(pairs)}"
