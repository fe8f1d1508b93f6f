"""How the protocols differ, as data. docs/revisions.md has the same table."""

import dataclasses
from dataclasses import dataclass

SGLANG_SERVICE = "sglang.grpc.scheduler.SglangScheduler"
VLLM_SERVICE = "vllm.grpc.engine.VllmEngine"


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    name: str
    service: str = SGLANG_SERVICE
    lacks: tuple[str, ...] = ()
    """Options that it cannot carry, or that its servers ignore."""
    request_fields: tuple[str, ...]
    """What the option of that name may set."""
    has_every_rpc: bool = False
    """So that UNIMPLEMENTED is the server's own doing, and stays a status."""
    has_placeholders: bool = False
    """In GetModelInfo."""
    refuses_by_abort: bool = False
    """A refusal may come as a sample that ends in "abort", with no message."""
    resumes_kv_events: bool = False
    can_only_prefill: bool = True
    max_stops: int | None = None
    health_needs_prompt: bool = False
    has_early_sampling: bool = False
    """SamplingParams has its first numbering, and a zero in it means the engine's default."""


SUPERSET = Dialect(
    name="sglang",
    request_fields=(
        "mm_inputs",
        "disaggregated_params",
        "data_parallel_rank",
        "log_metrics",
        "timestamp",
    ),
    has_every_rpc=True,
    resumes_kv_events=True,
)
_OURS_ALONE = ("priority", "cache_salt", "hidden_states", "input_embeds", "logit_processor")
SMG = Dialect(
    name="sglang-smg",
    lacks=(*_OURS_ALONE, "seed", "images"),
    request_fields=("mm_inputs", "disaggregated_params"),
    has_placeholders=True,
    refuses_by_abort=True,  # Through smg-grpc-servicer 0.8.0.
)
OLD = dataclasses.replace(
    SMG,
    name="sglang-0.5.6",
    lacks=(*SMG.lacks, "repetition_penalty", "token_ids_logprob", "require_reasoning"),
    request_fields=("disaggregated_params",),
    health_needs_prompt=True,  # sglang 0.5.3.post1 has the field, and later ones pass over it.
)
RC2 = dataclasses.replace(
    OLD, name="sglang-0.5.3rc2", can_only_prefill=False, has_early_sampling=True
)
VLLM = Dialect(
    name="vllm",
    service=VLLM_SERVICE,
    lacks=(
        *_OURS_ALONE,
        "lora_id",
        "token_ids_logprob",
        "require_reasoning",
        "stream_interval",
        "custom_params",
    ),
    request_fields=(
        "mm_inputs",
        "data_parallel_rank",
        "kv_transfer_params",
        "kv_transfer_params_json",
    ),
    can_only_prefill=False,
    max_stops=4,
)
DIALECTS = {each.name: each for each in (SUPERSET, SMG, OLD, RC2, VLLM)}


def named(name: object) -> Dialect:
    if not isinstance(name, str) or name not in DIALECTS:
        raise ValueError(f"protocol must be None or one of {', '.join(DIALECTS)}, got {name!r}")
    return DIALECTS[name]
