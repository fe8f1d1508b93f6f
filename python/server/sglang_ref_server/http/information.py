"""Health, and what the worker says of itself."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..engine.load import Suspension
from ..front_end import reports
from ..front_end.sglang import SEMANTICS
from ..front_end.version import version
from ..worker.errors import quote
from ..worker.worker import Worker
from .route import PROMETHEUS, Answer, Audience, Call, Json, Route, Served, Text

# Gateways and trainers read these of SGLang's flags. Here each has only one value.
_FIXED_ARGS = {
    **dict.fromkeys(("pp_size", "ep_size", "dcp_size", "attn_dp_size", "nnodes"), 1),
    **dict.fromkeys(("quantization", "preferred_sampling_params", "kv_events"), None),
    **dict.fromkeys(("enable_dp_attention", "trust_remote_code", "allow_auto_truncate"), False),
    "enable_return_hidden_states": True,
    "node_rank": 0,
    "stream_interval": 1,
    "load_format": "auto",
    "frontend": "python",
}
_MODEL_ARGS = (
    *("model_path", "served_model_name", "tokenizer_path", "preferred_sampling_params"),
    *("weight_version", "load_format", "reasoning_parser", "tool_call_parser"),
    *("disaggregation_mode",),
)


def routes(served: Served) -> list[Route]:
    tables = {
        Audience.ANYONE: {
            **dict.fromkeys(("/health", "/health_generate", "/ping"), _health),
            "/ready": _ready,
            "/metrics": _metrics,
        },
        Audience.CALLERS: {
            **dict.fromkeys(("/model_info", "/get_model_info"), _model_info),
            **dict.fromkeys(("/server_info", "/get_server_info"), _server_info),
            "/v1/models": _models,
            "/v1/models/{model}": _model,
        },
    }
    return [
        Route(path, partial(handler, served), ("GET", "HEAD"), audience)
        for audience, handlers in tables.items()
        for path, handler in handlers.items()
    ]


async def _health(served: Served, _: Call) -> Answer:
    reason = await served.worker.unhealthy_reason()
    return Text() if reason is None else Text(reason, 503)


async def _ready(served: Served, call: Call) -> Answer:
    if Suspension.PAUSED in served.worker.engine.load.suspensions:
        return Text("generation is paused", 503)
    return await _health(served, call)


async def _metrics(served: Served, _: Call) -> Answer:
    if served.metrics is None:
        return Json({"detail": "/metrics is served only with --enable-metrics"}, 404)
    return Text(served.metrics().decode(), content_type=PROMETHEUS)


def _args(served: Served) -> dict[str, Any]:
    args = _FIXED_ARGS | reports.server_args(served.worker, served.ports)
    return args | {"port": served.port, "http_port": served.port, "grpc_port": served.ports.main}


async def _model_info(served: Served, _: Call) -> Answer:
    deployment, args = served.worker.deployment, _args(served)
    can, metadata = deployment.capabilities, deployment.metadata
    task = "none" if can.generates else "classify" if can.labels else "embed"
    return Json(
        {
            **{name: args.get(name) for name in _MODEL_ARGS},
            "is_generation": can.generates,
            "has_image_understanding": can.images is not None,
            "has_audio_understanding": False,
            "model_type": metadata.model_type,
            "architectures": metadata.architectures,
            "embedding": {"enabled": not can.generates, "task": task},
        }
    )


async def _server_info(served: Served, _: Call) -> Answer:
    worker, report = served.worker, served.worker.load()
    deployment, scheduling = worker.deployment, report.engine.limits
    memory = reports.load_sections(worker, report, ["memory"])["memory"]
    args = _args(served) | {
        "max_running_requests": scheduling.max_running,
        "max_queued_requests": scheduling.max_queued,
        "max_prefill_tokens": scheduling.prefill_tokens_per_step,
        "page_size": deployment.capacity.page_size,
    }
    state = {
        "world_size": 1,
        "effective_max_running_requests_per_dp": scheduling.max_running,
        "last_gen_throughput": report.tokens_per_s,
        "memory_usage": {
            "weight": memory["weight_gb"],
            "kvcache": memory["kv_cache_gb"],
            "token_capacity": memory["token_capacity"],
        },
    }
    if speculative := reports.load_sections(worker, report, ["spec"]).get("speculative"):
        state["avg_spec_accept_length"] = speculative["accept_length"]
    return Json(
        {
            **args,
            "status": "draining" if worker.stopping.is_set() else "ready",
            "max_total_num_tokens": deployment.capacity.tokens,
            "max_req_len": deployment.max_length,
            "max_req_input_len": SEMANTICS.longest_prompt(deployment),
            "version": version(),
            "internal_states": [args | state],
            "model_details": _model_details(worker),
        }
    )


def _model_details(worker: Worker) -> dict[str, Any]:
    """SGLang tells none of this over HTTP. With it, our client knows as much as over gRPC."""
    metadata = worker.deployment.metadata
    names = ("vocab_size", "eos_token_ids", "bos_token_id", "pad_token_id")
    return {
        **{name: getattr(metadata, name) for name in names},
        "id2label": {
            str(at): name for at, name in enumerate(worker.deployment.capabilities.labels)
        },
        "default_sampling_params": dict(metadata.default_sampling),
    }


async def _models(served: Served, _: Call) -> Answer:
    return Json({"object": "list", "data": list(_cards(served.worker))})


async def _model(served: Served, call: Call) -> Answer:
    name = call.path_values["model"]
    for card in _cards(served.worker):
        if card["id"] == name:
            return Json(card)
    error = {"type": "invalid_request_error", "param": "model", "code": "model_not_found"}
    return Json({"error": {"message": f"model: {quote(name)} does not exist", **error}}, 404)


def _cards(worker: Worker) -> Iterator[dict[str, Any]]:
    deployment, name = worker.deployment, worker.deployment.served_model_name
    card = {"object": "model", "created": int(deployment.started_at), "owned_by": "sglang"}
    length = deployment.context_length
    yield {"id": name, **card, "root": name, "parent": None, "max_model_len": length}
    for slot in worker.adapters:
        adapter = slot.adapter.name
        yield {"id": adapter, **card, "root": slot.path, "parent": name, "max_model_len": None}
