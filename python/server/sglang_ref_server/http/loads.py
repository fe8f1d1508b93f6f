"""`/v1/loads`, by which gateways choose a worker."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ..front_end import reports
from ..front_end.version import version
from ..worker import checks
from ..worker.worker import Worker
from .errors import flat
from .fields import Fields
from .route import PROMETHEUS, Answer, Call, Json, Route, Served, Text

_PREFIXES = {"speculative": "spec", "disaggregation": "disagg"}
# A request reaches the engine with no queue between, and no cache lies in the host's memory.
_ALWAYS_ZERO = (
    *("num_unreceived_reqs", "num_unreceived_uncached_tokens", "num_prealloc_ready_tokens"),
    *("num_waiting_prefetch_tokens",),
)
_NEVER_QUEUED = ("decode_host_pool_blocked", "decode_host_staged_landed_reqs")


def routes(served: Served) -> list[Route]:
    return [Route("/v1/loads", partial(_loads, served.worker), ("GET",), error_shape=flat)]


async def _loads(worker: Worker, call: Call) -> Answer:
    query = Fields(call.query)
    include = [name.strip() for name in query.get("include", str, "").split(",") if name]
    form = checks.one_of("format", query.get("format", str, "json"), ("json", "prometheus"))
    loads = [_load(worker, include)] * (query.get("dp_rank", int, 0) == 0)
    if form == "prometheus":
        lines = (line for load in loads for line in _gauges("sglang", load))
        return Text("".join(lines), content_type=PROMETHEUS)
    device = worker.deployment.backend.get("device", "cpu")
    return Json(
        {
            "timestamp": reports.now(),
            "version": version(),
            "accelerator": device if device.startswith("cuda") else None,
            "num_accelerators": 1,
            "process_start_time": worker.deployment.started_at,
            "loads": loads,
        }
    )


def _load(worker: Worker, include: list[str]) -> dict[str, Any]:
    report = worker.load()
    engine, totals = report.engine, reports.load(report)
    del totals["num_total_reqs"]
    sections = reports.load_sections(worker, report, include)
    if transfers := sections.get("disaggregation"):
        transfers["prefill_bootstrap_queue_reqs"] = transfers.pop("prefill_prealloc_queue_reqs")
        transfers |= dict.fromkeys(_NEVER_QUEUED, 0)
    if queues := sections.get("queues"):
        queues["prealloc_ready"] = 0
    return {
        "timestamp": time.time(),
        "dp_rank": 0,
        **totals,
        "num_total_tokens": engine.used_tokens + engine.waiting_tokens,
        "num_active_tokens": engine.used_tokens,
        "total_received_tokens": engine.prompt_tokens,
        "total_prefill_uncached_tokens": engine.prompt_tokens - engine.cached_tokens,
        **dict.fromkeys(_ALWAYS_ZERO, 0),
        **sections,
    }


def _gauges(prefix: str, values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        name = f"{prefix}_{_PREFIXES.get(key, key)}"
        if isinstance(value, dict):
            yield from _gauges(name, value)
        elif isinstance(value, int | float) and key != "dp_rank":
            yield f'# TYPE {name} gauge\n{name}{{dp_rank="0"}} {value}\n'
