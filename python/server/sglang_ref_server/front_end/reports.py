"""The facts that several protocols report, under the field names that they share."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from ..worker import checks
from ..worker.deployment import Deployment
from ..worker.telemetry.reports import LoadReport
from ..worker.worker import Worker
from .ports import Ports

GIGABYTE = 1 << 30  # SGLang counts in these.
_SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def model(deployment: Deployment, no_token: int = -1) -> dict[str, Any]:
    metadata, defaults = deployment.metadata, deployment.metadata.default_sampling
    return {
        "model_path": deployment.config.model_name,
        "tokenizer_path": deployment.tokenizer_path,
        "is_generation": deployment.capabilities.generates,
        "supports_vision": deployment.capabilities.images is not None,
        "served_model_name": deployment.served_model_name,
        "max_context_length": deployment.context_length,
        "vocab_size": metadata.vocab_size,
        "model_type": metadata.model_type,
        "architectures": metadata.architectures,
        "eos_token_ids": metadata.eos_token_ids,
        "pad_token_id": no_token if metadata.pad_token_id is None else metadata.pad_token_id,
        "bos_token_id": no_token if metadata.bos_token_id is None else metadata.bos_token_id,
        "default_sampling_params_json": json.dumps(defaults) if defaults else "",
    }


def load(report: LoadReport) -> dict[str, Any]:
    engine = report.engine
    return {
        "num_running_reqs": report.running,
        "num_waiting_reqs": report.waiting,
        "num_total_reqs": report.running + report.waiting,
        "num_used_tokens": engine.used_tokens,
        "max_total_num_tokens": report.capacity.tokens,
        "token_usage": report.token_usage,
        "gen_throughput": report.tokens_per_s,
        "cache_hit_rate": engine.cache_hit_rate,
        "utilization": report.utilization,
        "max_running_requests": engine.limits.max_running,
        "num_waiting_uncached_tokens": engine.waiting_tokens,
    }


def server_args(worker: Worker, ports: Ports) -> dict[str, Any]:
    """Return the flags as JSON values, with what was derived at the start and without the keys."""
    deployment = worker.deployment
    config = deployment.config
    shown = {
        each.name: getattr(config, each.name) for each in dataclasses.fields(config) if each.repr
    }
    return {
        **json.loads(json.dumps(shown)),  # Tuples become lists.
        **deployment.backend,
        "model_path": config.model_name,
        "port": ports.main,
        "tokenizer_path": deployment.tokenizer_path,
        "served_model_name": deployment.served_model_name,
        "weight_version": worker.engine.load.weight_version,
        "context_length": deployment.context_length,
        "max_total_tokens": deployment.capacity.tokens,
        "chunked_prefill_size": deployment.chunked_prefill_size,
        "disaggregation_bootstrap_port": ports.bootstrap,
        "tp_size": 1,
        "dp_size": 1,
    }


def load_sections(
    worker: Worker, report: LoadReport, include: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return those parts of SGLang's load report that were asked for, and that apply here."""
    wanted = {checks.one_of("include", name, _SECTIONS) for name in include}
    wanted = set(_SECTIONS) if not wanted or "all" in wanted else wanted
    deployment, adapters = worker.deployment, worker.adapters
    load, capacity = report.engine, report.capacity
    sections: dict[str, dict[str, Any]] = {}
    if "memory" in wanted:
        sections["memory"] = {
            "weight_gb": capacity.weight_bytes / GIGABYTE,
            "kv_cache_gb": capacity.pool_bytes / GIGABYTE,
            "graph_gb": capacity.graph_bytes / GIGABYTE,
            "token_capacity": capacity.tokens,
        }
    if "spec" in wanted and deployment.config.speculative_algorithm is not None:
        sections["speculative"] = {
            "accept_length": 1 + load.accepted_tokens / max(load.verifications, 1),
            "accept_rate": load.accepted_tokens / max(load.drafted_tokens, 1),
        }
    # Without a folder to load from, there will never be more than those given at start.
    adapts = deployment.capabilities.load_adapter and (adapters or deployment.allowed_paths)
    if "lora" in wanted and adapts:
        sections["lora"] = {
            "slots_used": len(adapters),
            "slots_total": adapters.slot_count,
            "utilization": len(adapters) / adapters.slot_count,
        }
    if "disagg" in wanted:
        sections["disaggregation"] = _transfers(worker)
    if "queues" in wanted:
        sections["queues"] = {
            "waiting": load.waiting - load.retracted - load.parked,
            "grammar": report.preparing,
            "retracted": load.retracted,
            "paused": load.parked + load.running * bool(load.suspensions),
        }
    return sections


def _transfers(worker: Worker) -> dict[str, Any]:
    mode, report = worker.deployment.config.disaggregation_mode, worker.disaggregation.report()
    return {
        "mode": mode,
        "prefill_prealloc_queue_reqs": report.unclaimed_rooms,
        "prefill_inflight_queue_reqs": report.claimed_rooms,
        "decode_prealloc_queue_reqs": report.waiting_fetches,
        "decode_transfer_queue_reqs": report.running_fetches,
        "decode_retracted_queue_reqs": worker.engine.load.retracted * (mode == "decode"),
        "kv_transfer_speed_gb_s": report.last_bytes_per_s / GIGABYTE,
        "kv_transfer_latency_ms": report.last_seconds * 1000,
    }
