"""How sglang 1.0.1 behaves. docs/reference/stand-ins.md tells it in words."""

from dataclasses import dataclass, replace

from ...front_end.sglang import EXACT_SEMANTICS, SEMANTICS
from ...worker.generation.params import Semantics


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    semantics: Semantics
    has_standard_services: bool = True  # These are grpc.health.v1 and reflection.
    zeroes_last_id: bool = False  # Prompt logprobs give the vocabulary's last id as 0.


DEFAULT = Dialect(semantics=replace(SEMANTICS, unique_ids=False))
EXACT = Dialect(
    semantics=replace(EXACT_SEMANTICS, unique_ids=False),
    has_standard_services=False,
    zeroes_last_id=True,
)
