"""The facts that every protocol reports, under the field names that they all use."""

import functools
import json
from datetime import datetime, timezone
from importlib import metadata
from typing import Any

from ....worker.deployment import Deployment
from ....worker.worker import Site

_NO_TOKEN = -1


@functools.cache
def version() -> str:
    try:
        return metadata.version("sglang-scheduler")
    except metadata.PackageNotFoundError:  # Run from a source tree.
        return "unknown"


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def model(deployment: Deployment) -> dict[str, Any]:
    card, defaults = deployment.card, deployment.card.default_sampling
    return {
        "model_path": deployment.config.model_path,
        "tokenizer_path": deployment.tokenizer_path,
        "is_generation": deployment.features.generates,
        "supports_vision": deployment.features.encode_images is not None,
        "served_model_name": deployment.served_model_name,
        "max_context_length": deployment.context_length,
        "vocab_size": card.vocab_size,
        "model_type": card.model_type,
        "architectures": card.architectures,
        "eos_token_ids": card.eos_token_ids,
        "pad_token_id": _NO_TOKEN if card.pad_token_id is None else card.pad_token_id,
        "bos_token_id": _NO_TOKEN if card.bos_token_id is None else card.bos_token_id,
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
