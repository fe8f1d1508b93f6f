"""How the revisions of the SGLang service differ. docs/reference/revisions.md tells it in words."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ....worker.generation.framing import StreamFormat
from ....worker.generation.params import SGLANG, Semantics
from ...status import Trailers


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """How one revision behaves. The defaults are those of our own protocol."""

    stubs: str = "sglang"  # This package's schema also sets the RPCs and the layout of Embed.
    stream: StreamFormat = field(default_factory=StreamFormat)
    semantics: Semantics = SGLANG
    # Errors are messages, and a request that the model cannot run just ends in "abort".
    errors_in_band: bool = False
    limit_outranks_stops: bool = False  # With this, a stop token also outranks a stop string.
    # In these fields of SamplingParams, a zero stands for another value.
    zero_means: Mapping[str, float] = field(default_factory=dict)
    # These two list fields by their path from the request.
    ignored: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()
    unimplemented: tuple[str, ...] = ()  # The schema has these RPCs, but the engine does not.
    has_extensions: bool = True
    # GetModelInfo gives fixed values for some facts, and its max_req_input_len is exclusive.
    has_placeholders: bool = False
    has_standard_health: bool = True
    health_needs_prompt: bool = False
    aborts_always_succeed: bool = False
    resumes_kv_events: bool = True
    full_queue_is_unavailable: bool = False
    no_valid_token_trailers: Trailers = ()


_IGNORED_BY_ALL = (
    "input_embeds",
    "custom_logit_processor",
    "data_parallel_rank",
    "sampling_params.custom_params",
    "is_cross_encoder",
    "texts",
)
_RAW_MEDIA = tuple(
    f"mm_inputs.{kind}_{form}" for kind in ("image", "video", "audio") for form in ("urls", "data")
)
_UPSTREAM = Dialect(has_extensions=False, has_placeholders=True, aborts_always_succeed=True)
_SMG = replace(
    _UPSTREAM,
    stubs="sglang_smg",
    stream=StreamFormat(ending="repeated", numbers_unstreamed=False),
    ignored=(*_IGNORED_BY_ALL, *_RAW_MEDIA),
    refused=("return_hidden_states",),
    unimplemented=("LoadLoRAAdapter", "UnloadLoRAAdapter", "ListLoadedLoRAAdapters"),
    resumes_kv_events=False,
    full_queue_is_unavailable=True,
    no_valid_token_trailers=(("smg-constraint-failed", "engine"),),
)
_0_5_6 = replace(
    _UPSTREAM,
    stubs="sglang_0_5_6",
    stream=StreamFormat(ending="withheld", numbers_unstreamed=False),
    errors_in_band=True,
    limit_outranks_stops=True,
    semantics=replace(SGLANG, scores_from_prompt_end=False),
    ignored=(
        *_IGNORED_BY_ALL,
        "mm_inputs",
        "return_hidden_states",
        "token_ids_logprob",
        "sampling_params.repetition_penalty",
    ),
)
_0_5_3RC2 = replace(
    _0_5_6,
    stubs="sglang_0_5_3rc2",
    zero_means={"temperature": 1.0, "max_new_tokens": 128},
    ignored=(*_0_5_6.ignored, "sampling_params.lora_path", "sampling_params.token_healing"),
    has_standard_health=False,
    health_needs_prompt=True,
)
DIALECTS = {
    "sglang": Dialect(),
    "sglang-smg": _SMG,
    "sglang-0.5.6": _0_5_6,
    "sglang-0.5.3rc2": _0_5_3RC2,
}
