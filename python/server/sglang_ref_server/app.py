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
from .rpc import sglang
from .rpc.listener import Listener, check_port
from .rpc.worker import Worker

_log = logging.getLogger(__name__)
_DRAIN_TIMEOUT_S = 30.0


@dataclass(frozen=True, slots=True)
class Server:
    address: str
    deployment: Deployment
    worker: Worker
    metrics_port: int | None


@contextlib.asynccontextmanager
async def serving(config: ServerConfig) -> AsyncIterator[Server]:
    """Serve inside the block. Leaving it lets open requests finish first."""
    check_port(config.host, config.port)  # Before the slow part.
    engine, deployment = assemble(config)
    listener = Listener(config.host, config.port)
    worker = Worker(
        engine, config.random_seed, config.max_queued_requests + config.max_running_requests
    )
    metrics = None
    try:
        if config.enable_metrics:
            from .rpc.metrics import Metrics

            worker.observer = metrics = Metrics(worker, deployment)
        await listener.start(sglang.service(worker, deployment, listener.port))
        yield Server(listener.address, deployment, worker, metrics.port if metrics else None)
    finally:
        await listener.stop_serving()
        await worker.drain(_DRAIN_TIMEOUT_S)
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
    if server.metrics_port is not None:
        facts["metrics_port"] = str(server.metrics_port)
    pairs = (
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:@+-]+', value) else json.dumps(value)}"
        for key, value in facts.items()
    )
    return f"ready grpc://{server.address} {' '.join(pairs)}"
