"""How the revisions of the SGLang service differ. docs/reference/stand-ins.md tells it in words."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ....config import ServerConfig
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
    # That "abort" comes with a token, since the engine still runs a prompt of token 0 alone.
    runs_dummy_prompt: bool = False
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
    names_model: bool = True  # Otherwise served_model_name is empty, unless its flag is given.
    # Later releases added fields to GetModelInfo. It has those of our schema, apart from these.
    model_info_lacks: tuple[str, ...] | None = None
    always_reports_transfers: bool = False
    tops_next_token: bool = False  # A request for no tokens gets the next token's top logprobs.
    has_standard_health: bool = True
    health_needs_prompt: bool = False
    aborts_always_succeed: bool = False
    resumes_kv_events: bool = True
    full_queue_is_unavailable: bool = False
    no_valid_token_trailers: Trailers = ()

    # Only --exact-quirks changes the rest.
    checks_values: bool = True  # unchecked.py says what happens otherwise.
    has_additions: bool = True  # These are the trailer of weight versions, and reflection's `v1`.
    zeroes_last_id: bool = False  # Prompt logprobs give the vocabulary's last id as 0.
    shows_traceback: bool = False
    stop_strings_kill: bool = False
    warms_prefix: bool = False  # With n above 1, the prompt is cached before the samples run.
    abort_is_error: bool = False  # An aborted call with one sample ends in an error with "499".
    generate_always_fails: bool = False
    embed_always_fails: bool = False
    embed_on_generator: Literal["refused", "hangs", "fails"] = "refused"
    load_interval_steps: int | None = None  # GetLoads reads a note that is renewed this often.
    loads_time_out_s: float | None = None  # GetLoads is there, but gets no answer from the engine.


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
_UPSTREAM = Dialect(
    semantics=replace(
        SGLANG,
        closes_schemas=True,
        may_end_before_constraint=True,
        prompt_margin=7,
        output_margin=2,
    ),
    has_extensions=False,
    has_placeholders=True,
    tops_next_token=True,
    aborts_always_succeed=True,
)
_SMG = replace(
    _UPSTREAM,
    stubs="sglang_smg",
    stream=StreamFormat(ending="repeated", numbers_unstreamed=False),
    ignored=(*_IGNORED_BY_ALL, *_RAW_MEDIA),
    refused=("return_hidden_states",),
    unimplemented=("LoadLoRAAdapter", "UnloadLoRAAdapter", "ListLoadedLoRAAdapters"),
    names_model=False,
    always_reports_transfers=True,
    resumes_kv_events=False,
    full_queue_is_unavailable=True,
    no_valid_token_trailers=(("smg-constraint-failed", "engine"),),
)
_0_5_6 = replace(
    _UPSTREAM,
    stubs="sglang_0_5_6",
    stream=StreamFormat(ending="withheld", numbers_unstreamed=False),
    errors_in_band=True,
    runs_dummy_prompt=True,
    limit_outranks_stops=True,
    model_info_lacks=("default_sampling_params_json",),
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
    semantics=replace(_0_5_6.semantics, scores_from_prompt_end=False),
    zero_means={"temperature": 1.0, "max_new_tokens": 128},
    ignored=(*_0_5_6.ignored, "sampling_params.lora_path", "sampling_params.token_healing"),
    has_standard_health=False,
    health_needs_prompt=True,
)
_0_5_3RC0 = replace(
    _0_5_3RC2,
    stubs="sglang_0_5_3rc0",
    ignored=(
        *_0_5_3RC2.ignored,
        *("return_logprob", "top_logprobs_num", "disaggregated_params", "dp_balance_id"),
        *("sampling_params.n", "sampling_params.structural_tag"),
        *("sampling_params.logit_bias", "sampling_params.stream_interval"),
    ),
    aborts_always_succeed=False,
)
_DIALECTS = {
    "sglang": Dialect(),
    "sglang-smg": _SMG,
    "sglang-0.5.6": _0_5_6,
    "sglang-0.5.3rc2": _0_5_3RC2,
    "sglang-0.5.3rc0": _0_5_3RC0,
}


def _exact(dialect: Dialect, **habits: Any) -> Dialect:
    """Add the habits that all releases share, and these fields of `Semantics`."""
    shared: dict[str, Any] = {
        "unique_ids": False,
        "allows_empty_id": True,
        "checks_ranges": False,
        "aborts_by_prefix": True,
        "ends_late_with_constraint": True,
        "greedy_batch_skips_temperature": True,
    }
    semantics = replace(dialect.semantics, **shared | habits)
    return replace(
        dialect,
        semantics=semantics,
        checks_values=False,
        has_additions=False,
        zeroes_last_id=True,
        warms_prefix=True,
    )


_EXACT_DIALECTS = {
    "sglang-smg": replace(
        _exact(_SMG, loses_calls=True, schema_kind="sglang_json_schema"),
        stream=replace(_SMG.stream, always_chunks_last=True),
        embed_on_generator="fails",
        load_interval_steps=15,
    ),
    "sglang-0.5.6": replace(
        _exact(_0_5_6, loses_calls=True, outliving_samples=2),
        # These zeros are taken as they are, and either leaves only the best token.
        zero_means={"top_k": 1, "top_p": 1e-30},
        shows_traceback=True,
        embed_on_generator="hangs",
        loads_time_out_s=30,
    ),
    "sglang-0.5.3rc2": replace(
        _exact(_0_5_3RC2, aborts_only_lone_samples=True, outliving_samples=1),
        stream=replace(_0_5_3RC2.stream, numbers_streamed=False),
        ignored=(
            *_0_5_3RC2.ignored,
            "sampling_params.logit_bias",
            "sampling_params.stream_interval",
        ),
        aborts_always_succeed=False,
        shows_traceback=True,
        stop_strings_kill=True,
        abort_is_error=True,
        embed_always_fails=True,
    ),
    "sglang-0.5.3rc0": replace(
        _0_5_3RC0,
        has_additions=False,
        shows_traceback=True,
        generate_always_fails=True,
        embed_always_fails=True,
    ),
}


def dialect_of(config: ServerConfig) -> Dialect:
    return (_EXACT_DIALECTS if config.exact_quirks else _DIALECTS)[config.protocol]
