"""The facts that every protocol reports, under the field names that they all use."""

import functools
import importlib.metadata
import json
from datetime import datetime, timezone
from typing import Any

from ....worker.deployment import Deployment
from ....worker.worker import Site

_NO_TOKEN = -1


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("sglang-scheduler")
    except importlib.metadata.PackageNotFoundError:  # Run from a source tree.
        return "unknown"


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def model(deployment: Deployment) -> dict[str, Any]:
    metadata, defaults = deployment.metadata, deployment.metadata.default_sampling
    return {
        "model_path": deployment.config.model_path,
        "tokenizer_path": deployment.tokenizer_path,
        "is_generation": deployment.capabilities.generates,
        "supports_vision": deployment.capabilities.encode_images is not None,
        "served_model_name": deployment.served_model_name,
        "max_context_length": deployment.context_length,
        "vocab_size": metadata.vocab_size,
        "model_type": metadata.model_type,
        "architectures": metadata.architectures,
        "eos_token_ids": metadata.eos_token_ids,
        "pad_token_id": _NO_TOKEN if metadata.pad_token_id is None else metadata.pad_token_id,
        "bos_token_id": _NO_TOKEN if metadata.bos_token_id is None else metadata.bos_token_id,
        "default_sampling_params_json": json.dumps(defaults) if defaults else "",
    }


def load(site: Site) -> dict[str, Any]:
    worker, deployment = site.worker, site.deployment
    state, pool = worker.engine.load, deployment.capacity.tokens
    running = state.running + site.held_requests
    waiting = state.waiting + worker.completing_requests
    most_running = state.limits.max_running
    return {
        "num_running_reqs": running,
        "num_waiting_reqs": waiting,
        "num_total_reqs": running + waiting,
        "num_used_tokens": state.used_tokens,
        "max_total_num_tokens": pool,
        "token_usage": state.used_tokens / pool,
        "gen_throughput": worker.engine.tokens_per_s,
        "cache_hit_rate": state.cache_hit_rate,
        "utilization": max(state.used_tokens / pool, state.running / most_running),
        "max_running_requests": most_running,
        "num_waiting_uncached_tokens": state.waiting_tokens,
    }
