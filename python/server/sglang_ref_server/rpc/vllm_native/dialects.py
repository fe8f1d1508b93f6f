"""Which habits of vLLM's own services the stand-in has. docs/reference/vllm-native.md has more."""

from dataclasses import dataclass, replace

from ...worker.generation.params import VLLM, VLLM_EXACT, Semantics


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    semantics: Semantics
    has_additions: bool = True  # These are the trailer of weight versions, and reflection.
    ignores_unserved: bool = False  # Otherwise a watermark or a thinking budget is refused.
    reasons: bool = True  # A constraint can wait for the end of a thinking block.
    holds_by_length: bool = False  # `TextFormat` explains this one.
    lora_needs_flag: bool = False  # Adapters are off unless the server's flags can provide one.
    survives_true_schema: bool = True


# The service has no n above 1, so clients send several calls under one id.
DEFAULT = Dialect(semantics=replace(VLLM, unique_ids=False, schema_kind="vllm_native_json_schema"))
EXACT = Dialect(
    semantics=replace(VLLM_EXACT, schema_kind="vllm_native_json_schema"),
    has_additions=False,
    ignores_unserved=True,
    reasons=False,
    holds_by_length=True,
    lora_needs_flag=True,
    survives_true_schema=False,
)
