"""`--dry-run`: says whether a model will be served, without its weights and without a port."""

from collections.abc import Iterator

from .app import worker_configs
from .assemble import Assembler
from .config import SIM, ServerConfig
from .engine.runner import Capacity
from .forecast import Forecast, in_units
from .front_end.access import read_access

_Rows = Iterator[tuple[str, str]]
_CAVEAT = (
    "The weights were not read, so the start can still refuse a damaged checkpoint, "
    "or a model that fails its probe."
)


def report(config: ServerConfig) -> Iterator[str]:
    """Yield the report's lines. A refusal is the start's own StartupError, after what is known."""
    worker_configs(config)
    read_access(config)
    forecast = Assembler(config).forecast
    yield from _aligned(_model(config, forecast))
    capacity = forecast.check(config, forecast.weight_bytes)
    if capacity is not None:
        yield from _aligned(_pools(capacity))
    yield f"\n{config.model_name} will be served."
    # Workers load in turn, so only one of them is ever at its peak.
    peak = forecast.peak_bytes + (config.workers - 1) * forecast.weight_bytes
    if forecast.facts["device"] == "cpu" and peak > (forecast.free_bytes or peak):
        yield "Its weights fit, but memory may run out while they load."
    if config.model_path != SIM:
        yield _CAVEAT


def _model(config: ServerConfig, forecast: Forecast) -> _Rows:
    yield "path", f"{forecast.path} (ops={forecast.facts['ops']})"
    yield "device", forecast.facts["device"]
    yield "dtype", forecast.facts["dtype"]
    yield "quantisation", forecast.quantisation
    yield "task", "generate" if forecast.generates else "embed or classify"
    yield "images", forecast.images
    yield "context length", str(forecast.context_length)
    if forecast.token_bytes is None:
        yield "cache", "unknown until the model runs"
    else:
        yield "recurrent", "yes" if forecast.state_bytes else "no"
        yield "KV per token", in_units(forecast.token_bytes)
    if forecast.state_bytes:
        yield "state per sample", in_units(forecast.state_bytes)
    if size := forecast.weight_bytes:
        in_all = f", or {in_units(size * config.workers)} for {config.workers} workers"
        yield "weights", in_units(size) + in_all * (config.workers > 1)
        yield "peak while loading", f"about {in_units(forecast.peak_bytes)} on the host"
    if forecast.free_bytes is not None:
        yield "free memory", in_units(forecast.free_bytes)


def _pools(capacity: Capacity) -> _Rows:
    if capacity.kv_bytes:
        yield "KV pool", f"up to {capacity.tokens} tokens, {in_units(capacity.kv_bytes)}"
    if slots := capacity.state_slots:
        yield "state pool", f"up to {slots} slots, {in_units(slots * capacity.state_bytes)}"


def _aligned(rows: _Rows) -> Iterator[str]:
    return (f"{name + ':':20}{value}" for name, value in rows)
