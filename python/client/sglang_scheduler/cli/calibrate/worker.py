"""What a worker says about itself that bears on its timing."""

from dataclasses import dataclass, field
from typing import Any

from sglang_scheduler import SchedulerClient, SchedulerError
from sglang_scheduler._timing_profile import Profile
from sglang_scheduler.cli._server_options import if_offered

_ASSUMED_CONTEXT = 1024
_CONTEXT_MARGIN = 8  # The engines keep up to this many tokens of their contexts for themselves.


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker:
    """The limits within which the probes stay, and a profile with the settings but no terms."""

    model: str = ""
    max_length: int  # A request may have this many tokens of prompt and output.
    profile: Profile
    is_busy: bool = False
    doubts: list[str] = field(default_factory=list)


def describe(client: SchedulerClient, context_length: int | None) -> Worker:
    model, server = if_offered(client.model_info), if_offered(client.server_info)
    if model and model.max_req_input_len and not model.is_generation:
        raise SchedulerError("calibrate needs a model that generates, and this one embeds")
    told = server.server_args | server.scheduler_info if server else {}
    if isinstance(told.get("deployment_info"), dict):  # sglang-api-v1 has its settings there.
        told |= told["deployment_info"]
    chunk = _first_count(told, "chunked_prefill_size", "max_batched_tokens", "max_prefill_tokens")
    loads = if_offered(client.loads) or []
    # SGLang derives the limit where its flag is unset, and tells it with its load.
    derived = sum(load.max_running_requests for load in loads) or None
    running = _first_count(told, "max_running_requests", "max_num_seqs") or derived
    # Up to SGLang 0.5.9, the reply has no field for the pool, but the scheduler's figures have it.
    pool = (server and server.max_total_num_tokens) or _first_count(told, "max_total_num_tokens")
    profile = Profile(
        chunked_prefill_size=chunk or -1,
        max_running_requests=running,
        max_total_tokens=pool,
        disable_radix_cache=told.get("disable_radix_cache") is True or None,
    )
    lengths = [each for each in (model and model.max_req_input_len, context_length) if each]
    doubts = {
        "tells no context length, so requests stay within "
        f"{_ASSUMED_CONTEXT} tokens; --context-length changes that": not lengths,
        "tells no prefill chunk, so prompts are taken to be computed whole": (
            not chunk and told.get("chunked_prefill_size") != -1
        ),
        "tells no limit on running requests, so sim will use its own": not running,
        "tells no size of its KV pool, so sim will use its own": not pool,
        "speculates, so its speed depends on the text, which here is noise": (
            told.get("speculative_algorithm")
        ),
        "has several data-parallel ranks, which sim will play as one": (
            (_first_count(told, "dp_size", "data_parallel_size") or 1) > 1
        ),
    }
    return Worker(
        model=model.served_model_name or model.model_path if model else "",
        max_length=min(lengths, default=_ASSUMED_CONTEXT) - _CONTEXT_MARGIN,
        profile=profile,
        is_busy=bool(server and server.active_requests)
        or any(load.num_running_reqs or load.num_waiting_reqs for load in loads),
        doubts=[f"the worker {doubt}" for doubt, holds in doubts.items() if holds],
    )


def _first_count(told: dict[str, Any], *names: str) -> int | None:
    """The engines differ in their names, and a protobuf Struct has only floats."""
    values = (told.get(name) for name in names)
    return next((int(v) for v in values if isinstance(v, int | float) and 1 <= v < 2**31), None)
