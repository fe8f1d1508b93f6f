"""The server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from . import lifetime
from .assemble import Assembler
from .config import ServerConfig, StartupError
from .front_end.access import Access, read_access
from .front_end.ignored import IgnoredFields
from .rpc import handoff
from .rpc.listener import Listener, check_port
from .rpc.registry import PROTOCOLS
from .rpc.service import Ports, Service
from .worker import limits
from .worker.errors import CallError
from .worker.worker import Worker

if TYPE_CHECKING:
    from .worker.telemetry.metrics import Metrics

_PORTS = ("port", "http_port", "metrics_port", "disaggregation_bootstrap_port")


@dataclass(frozen=True, slots=True)
class Server:
    """A worker that is being served, and where."""

    worker: Worker
    address: str
    ports: Ports
    metrics_port: int | None
    http_port: int | None

    @property
    def facts(self) -> dict[str, str]:
        """These are the pairs of its ready line."""
        deployment = self.worker.deployment
        facts = {
            "model": deployment.served_model_name,
            **deployment.backend,
            "context_length": str(deployment.context_length),
            "max_total_tokens": str(deployment.capacity.tokens),
        }
        if deployment.config.protocol != "sglang":
            facts["protocol"] = deployment.config.protocol
        ports = {
            "http_port": self.http_port,
            "metrics_port": self.metrics_port,
            "bootstrap_port": self.ports.bootstrap,
        }
        return facts | {name: str(port) for name, port in ports.items() if port is not None}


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
    closer.push_async_callback(worker.drain, lifetime.DRAIN_TIMEOUT_S)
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
    """Serve a model, or replay a recording, until the process is told to stop."""
    if config.replay is None:
        lifetime.run(config, serving(config))
    else:
        from .rpc.replay.serving import replaying

        lifetime.run(config, replaying(worker_configs(config)))
