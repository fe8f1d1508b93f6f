"""The facts that SGLang and vLLM both report, under the field names that they share."""

import json
from datetime import datetime, timezone
from typing import Any

from ....worker.deployment import Deployment
from ....worker.telemetry.reports import LoadReport


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def model(deployment: Deployment, no_token: int = -1) -> dict[str, Any]:
    metadata, defaults = deployment.metadata, deployment.metadata.default_sampling
    return {
        "model_path": deployment.config.model_path,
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
