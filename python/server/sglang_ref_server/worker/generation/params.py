"""What a caller asks for, as plain values that are not checked yet. Front ends fill these in."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...grammar import Kind
from .. import checks, limits
from ..deployment import Deployment
from .transcript import TextFormat


@dataclass(frozen=True, slots=True, kw_only=True)
class Semantics:
    """What an engine accepts, and how it samples. All its protocols share this.

    The defaults are SGLang's.
    """

    max_temperature: float = math.inf
    greedy_below: float = 1e-6
    min_temperature: float = 0.0  # A lower one that is not greedy is raised to this.
    max_repetition_penalty: float = 2
    greedy_allows_n: bool = True
    least_max_new_tokens: int = 0
    max_stop_strings: int = limits.STOP_STRINGS
    max_stop_token_ids: int | None = None  # Without a limit, the vocabulary's size applies.
    max_top_logprobs: int = limits.TOP_LOGPROBS
    ignore_eos_keeps_stop_ids: bool = False
    scores_from_prompt_end: bool = True  # `logprob_start` may be the prompt's length.
    unique_ids: bool = True  # Otherwise a request may take the id of one that is still open.
    allows_empty_id: bool = False
    closes_schemas: bool = False  # A JSON Schema allows only the members that it lists.
    schema_kind: Kind | None = None  # This kind also refuses the schemas that the engine does.
    stop_tokens_end_constraint: bool = False  # A constraint allows them just where it allows EOS.
    may_end_before_constraint: bool = False  # EOS may come in the thinking block before it.
    # The engine keeps these many positions of its context from a prompt, and from an output.
    prompt_margin: int = 0
    output_margin: int = 0
    # Otherwise sampling takes any finite value, and a negative temperature reverses the logits.
    checks_ranges: bool = True
    aborts_by_prefix: bool = False  # An abort ends every request whose id starts with the given.
    aborts_only_lone_samples: bool = False  # An abort needs the id of a call with one sample.
    # A call hears no more once its id is reused, or is aborted while it has one sample.
    loses_calls: bool = False
    # A stream with at least this many samples goes on when its caller leaves.
    outliving_samples: float = math.inf
    # The engine dies of more entries in a bias, or of more tokens to ban until `min_new_tokens`.
    survives_biases: float = math.inf
    survives_bans: float = math.inf
    # The engine's request types explain the switches below.
    consecutive_seeds: bool = False
    penalises_prompt: bool = False
    bias_first: bool = False
    renormalises: bool = False
    strings_before_min: bool = True
    earliest_string_wins: bool = False
    holds_partial_match: bool = True
    ends_with_constraint: bool = True
    ends_late_with_constraint: bool = False
    raw_logprobs: bool = False
    greedy_batch_skips_temperature: bool = False

    def longest_prompt(self, deployment: Deployment) -> int:
        return max(min(deployment.max_prompt_length, deployment.max_length - self.prompt_margin), 1)


SGLANG = Semantics()
# The limits are vLLM's defaults, which its clients have to live with.
VLLM = Semantics(
    max_temperature=2,
    greedy_below=0,
    min_temperature=0.01,
    max_repetition_penalty=math.inf,
    greedy_allows_n=False,
    least_max_new_tokens=1,
    max_stop_strings=4,
    max_stop_token_ids=128,
    max_top_logprobs=20,
    ignore_eos_keeps_stop_ids=True,
    closes_schemas=True,
    schema_kind="vllm_json_schema",
    may_end_before_constraint=True,
    consecutive_seeds=True,
    penalises_prompt=True,
    bias_first=True,
    renormalises=True,
    strings_before_min=False,
    earliest_string_wins=True,
    holds_partial_match=False,
    raw_logprobs=True,
)
VLLM_EXACT = dataclasses.replace(
    VLLM,
    unique_ids=False,
    allows_empty_id=True,
    stop_tokens_end_constraint=True,
    survives_biases=1024,
    survives_bans=128,
    ends_with_constraint=False,
)


class TensorInput(NamedTuple):
    field: str
    data: bytes
    shape: Sequence[int]
    dtype: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageInput:
    """A request's images as files, as URLs, or preprocessed for an expanded prompt."""

    field: str
    files: Sequence[bytes] = ()
    urls: Sequence[str] = ()
    pixel_values: TensorInput | None = None
    tensors: Mapping[str, TensorInput] = dataclasses.field(default_factory=dict)
    tensors_field: str = "tensors"
    placeholders: Sequence[tuple[int, int]] = ()  # Each is an offset and a length.
    placeholders_field: str = "placeholders"
    token_id: int | None = None
    like_vllm: bool = False  # Files are decoded as vLLM does, also where that loses something.


class Grammar(NamedTuple):
    field: str
    kind: Kind
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Prefill:
    """Asks a prefill worker to leave the prompt's KV in a room."""

    room: str
    room_field: str
    # The decode request is under way too. This one then draws a single token, and is answered
    # only when the KV has been taken.
    awaits_peer: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Decode:
    """Asks a decode worker to take the prompt's KV from a room of the prefill worker."""

    room: str  # An empty name takes any room that has this prompt.
    host: str
    host_field: str
    port: int
    port_field: str
    scores_prompt: bool  # Otherwise the prefill worker reports the prompt's logprobs.


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnParams:
    """Makes a request a turn of a session, whose history then goes before the prompt."""

    session_id: str
    parent_id: str | None = None  # This is the request id of the turn to continue.
    offset: int = 0  # Unless it is 0, the history is cut here. A negative one counts from the end.
    replaces: bool = False  # The turns that continued the parent so far are dropped.
    drops_previous_output: bool = False
    shares_history: bool = False  # Others may reuse the history's KV, which here they always may.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Params:
    request_id: str
    semantics: Semantics = SGLANG
    images: ImageInput | None = None
    data_parallel_rank: int = 0
    log_timings: bool = False
    output_text: TextFormat | None = None  # With this, replies have their tokens' text too.
    # Errors name a parameter as the caller's protocol does, where that differs.
    field_names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def field(self, parameter: str) -> str:
        return self.field_names.get(parameter, parameter)

    def checked_id(self) -> str:
        if self.request_id or not self.semantics.allows_empty_id:
            checks.name(self.field("request_id"), self.request_id)
        return self.request_id


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateParams(_Params):
    prompt: str | Sequence[int]
    truncate_prompt: int | None = None  # Only the last so many tokens stay; -1 keeps all that fit.
    n: int = 1
    seed: int | None = None
    priority: int = 0
    stream: bool = False
    stream_interval: int = 1
    reports_arrival: bool = False  # The stream opens with a reply that has no tokens.
    transfer: Prefill | Decode | None = None
    turn: TurnParams | None = None

    temperature: float = 1.0
    # For these three, 0 means no effect too, since some wires cannot tell it from unset.
    top_k: int = -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # The keys are token ids, as numbers or in decimal.
    logit_bias: Mapping[int, float] | Mapping[str, float] = dataclasses.field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # Unless it is empty, no other token is drawn.
    banned_sequences: Sequence[Sequence[int]] = ()  # The output completes none of these.
    grammar: Grammar | None = None
    require_reasoning: bool = False
    logit_processor: str = ""
    processor_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    max_new_tokens: int | None = None
    limit_must_fit: bool = False  # Otherwise the context cuts a limit that is too high.
    min_new_tokens: int = 0
    stop: Sequence[str] = ()
    stop_sees_special_tokens: bool = True
    stop_sees_stop_token: bool = True
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    logprobs: bool = False
    top_logprobs: int = 0
    token_ids_logprob: Sequence[int] = ()
    logprob_start: int = -1  # The prompt's tokens after this position are scored, unless it is -1.
    prompt_top_logprobs: int = 0
    prompt_token_ids_logprob: bool = False  # `token_ids_logprob` applies to the prompt too.
    ranks: bool = False  # Each token with a logprob has its rank too.
    # A front end lowers this if its logprobs are bulky, and says if a stream spreads them out.
    max_reply_logprobs: int = limits.LOGPROBS_PER_SAMPLE
    streams_deltas: bool = False  # No reply of a stream repeats an earlier one's tokens.
    hidden_states: bool = False
    max_hidden_values: int | None = None  # A front end sets this if its numbers are bulky.
    routed_experts: bool = False
    experts_from: int = 0  # They are returned from this position on. -1 is the prompt's last.

    adapter: str = ""
    cache_salt: str = ""
    reads_cache: bool = True
    input_embeds: Sequence[float] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedParams(_Params):
    prompt: str | Sequence[int] = ()
    token_type_ids: Sequence[int] = ()
    is_cross_encoder: bool = False
    texts: Sequence[str] = ()  # A cross-encoder's pair takes the place of the prompt.
