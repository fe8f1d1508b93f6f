"""How sglang 1.0.1 behaves. docs/reference/stand-ins.md tells it in words."""

from dataclasses import dataclass, replace

from ...worker.generation.params import SGLANG, Semantics


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    semantics: Semantics
    has_standard_services: bool = True  # These are grpc.health.v1 and reflection.
    zeroes_last_id: bool = False  # Prompt logprobs give the vocabulary's last id as 0.


DEFAULT = Dialect(
    semantics=replace(
        SGLANG,
        unique_ids=False,
        closes_schemas=True,
        schema_kind="sglang_json_schema",
        may_end_before_constraint=True,
        prompt_margin=6,
    )
)
EXACT = Dialect(
    semantics=replace(DEFAULT.semantics, allows_empty_id=True, greedy_batch_skips_temperature=True),
    has_standard_services=False,
    zeroes_last_id=True,
)
