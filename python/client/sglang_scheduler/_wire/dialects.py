"""How the protocols differ, as data. docs/reference/revisions.md has the same table."""

import dataclasses
from dataclasses import dataclass

from sglang_scheduler._checks import shown
from sglang_scheduler._input.request import Request
from sglang_scheduler.errors import UnsupportedError

SGLANG_SERVICE = "sglang.grpc.scheduler.SglangScheduler"
VLLM_SERVICE = "vllm.grpc.engine.VllmEngine"
SGLANG_NATIVE_SERVICE = "sglang.api.v1.SglangService"
VLLM_NATIVE_SERVICE, VLLM_CONTROL_SERVICE = "vllm.Inference", "vllm.Control"
SGLANG_HTTP_SERVICE = "/generate"  # HTTP has no services, so the main route stands for one.
_MAX_COPIES = 1024  # Each copy of a request is a call, with a thread or a task of its own.


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """How the servers of one protocol, or of one revision of it, behave."""

    name: str
    service: str
    """The service's full name picks the codec."""
    takes_ids: bool = True
    takes_text: bool = False
    """The server tokenizes a text prompt itself, so the client needs no tokenizer for one."""
    lacks: tuple[str, ...] = ()
    """The protocol cannot carry these options, or its servers ignore them."""
    request_fields: tuple[str, ...] = ()
    """The option `request_fields` may set these fields of the request."""
    max_stops: int | None = None
    """The client matches the stop strings itself if there are more than this."""
    spells_tokens: bool = False
    """A server that sends text also sends each token's own, beside its logprob."""
    draws_several_samples: bool = True
    """Where this is false, the client makes a call for each sample."""
    copies_share_id: bool = True
    """Where this is false, such a call would clash with an earlier one that has its id."""
    streams_several_samples: bool = True
    """Where this is false, a stream's samples cannot be told apart, so they are asked for whole."""
    refuses_by_abort: bool = False
    """A refusal may come as a sample that ends in "abort", with no message."""
    client_checks_ids: bool = False
    """The server may not check token ids, so the client learns the vocabulary's size."""
    is_unguarded: bool = False
    """Requests reach SGLang's own engine unchecked, and a bad one may kill it."""
    overruns_constraint: bool = False
    """With `ignore_eos`, the engine goes on past a constraint's end."""
    takes_tag_formats: bool = True
    """Where this is false, some releases take a structural tag only as triggers and structures."""
    may_delay_constraint: bool = False
    """A server with a reasoning parser starts every constraint after the thinking block."""
    can_only_prefill: bool = True
    """A request may ask for no tokens at all."""
    may_hide_labels: bool = False
    """A server that classifies may not report its labels, so the client looks for its config."""
    has_every_rpc: bool = False
    """No RPC is missing from the schema, so UNIMPLEMENTED stays a status for the caller."""
    doubt: str = ""
    """If detection only assumed this dialect, this says what it tried."""

    # Only the codecs in smg/ read the rest.
    has_placeholders: bool = False
    """GetModelInfo gives made-up values for the vocabulary, the context and the special tokens."""
    overstates_longest_prompt: bool = False
    """GetModelInfo gives the shortest prompt that is refused."""
    answers_loads: bool = True
    """Where this is false, GetLoads is missing or only times out."""
    ignores_raw_media: bool = False
    """The server reads `mm_inputs` only if it has `pixel_values`."""
    resumes_kv_events: bool = False
    """SubscribeKvEvents can start after a given batch."""
    health_needs_prompt: bool = False
    """HealthCheck fails unless its request has a prompt."""
    has_early_sampling: bool = False
    """SamplingParams has its first numbering, and a zero in it means the engine's default."""

    def check(self, request: Request) -> None:
        """Refuse an option in `lacks`, or a field that `request_fields` does not allow."""
        for option in self.lacks:
            if request.uses(option):
                raise self.refusal(option)
        if request.n > _MAX_COPIES and not self.draws_several_samples:
            raise self.refusal(f"n above {_MAX_COPIES}: it takes a call for each sample")
        allowed = self.request_fields
        for name in sorted((request.request_fields or {}).keys() - set(allowed)):
            if not allowed or any(name in each.request_fields for each in DIALECTS.values()):
                raise self.refusal(f"request_fields[{name!r}]")
            raise ValueError(f"request_fields takes {', '.join(allowed)}, not {name}")

    def id_of_copy(self, request_id: str, index: int) -> str:
        """The first copy always has the request's own id, so that an Abort finds it."""
        return request_id if self.copies_share_id or not index else f"{request_id}-{index}"

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the protocol {self.name} cannot honour {what}")


SUPERSET = Dialect(
    name="sglang",
    service=SGLANG_SERVICE,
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
_INNER_WORKINGS = ("hidden_states", "routed_experts", "input_embeds", "logit_processor")
_OURS_ALONE = ("priority", "cache_salt", *_INNER_WORKINGS)
SMG = Dialect(
    name="sglang-smg",
    service=SGLANG_SERVICE,
    lacks=(*_OURS_ALONE, "seed", "images"),
    request_fields=("mm_inputs", "disaggregated_params"),
    client_checks_ids=True,
    is_unguarded=True,
    overruns_constraint=True,
    has_placeholders=True,
    overstates_longest_prompt=True,
    ignores_raw_media=True,
    refuses_by_abort=True,  # smg-grpc-servicer does so up to 0.8.0.
)
OLD = dataclasses.replace(
    SMG,
    name="sglang-0.5.6",
    lacks=(
        *SMG.lacks,
        "repetition_penalty",
        "token_ids_logprob",
        "require_reasoning",
        "custom_params",
    ),
    answers_loads=False,
    takes_tag_formats=False,
    request_fields=("disaggregated_params",),
    health_needs_prompt=True,  # sglang 0.5.3.post1 has the field, and later ones pass over it.
)
RC2 = dataclasses.replace(
    OLD,
    name="sglang-0.5.3rc2",
    lacks=(*OLD.lacks, "logit_bias", "stream_interval"),
    max_stops=0,  # The engine dies of any.
    streams_several_samples=False,
    can_only_prefill=False,
    has_early_sampling=True,
)
RC0 = dataclasses.replace(
    RC2,
    name="sglang-0.5.3rc0",
    lacks=(
        *RC2.lacks,
        "structural_tag",
        *("prompt_logprobs_from", "prompt_logprobs", "top_logprobs", "logprobs"),
    ),
    request_fields=(),
    draws_several_samples=False,
    copies_share_id=False,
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
    may_delay_constraint=True,
    overruns_constraint=True,
    client_checks_ids=True,
    overstates_longest_prompt=True,
)
# Both engines ignore a priority unless a flag is set, which neither service reports.
_NOT_NATIVE = ("priority", *_INNER_WORKINGS)
SGLANG_NATIVE = Dialect(
    name="sglang-api-v1",
    service=SGLANG_NATIVE_SERVICE,
    lacks=(*_NOT_NATIVE, "images"),  # Nothing tells a model that would pass over the images.
    takes_text=True,
    spells_tokens=True,
    draws_several_samples=False,
    max_stops=32,
    client_checks_ids=True,
    is_unguarded=True,
    overruns_constraint=True,
)
VLLM_NATIVE = Dialect(
    name="vllm-native",
    service=VLLM_NATIVE_SERVICE,
    lacks=(*_NOT_NATIVE, "require_reasoning", "custom_params"),
    takes_text=True,
    draws_several_samples=False,
    max_stops=4,
    may_delay_constraint=True,
    client_checks_ids=True,
    overruns_constraint=True,
    can_only_prefill=False,
)
SGLANG_HTTP = dataclasses.replace(
    SGLANG_NATIVE,
    name="sglang-http",
    service=SGLANG_HTTP_SERVICE,
    lacks=(),
    request_fields=("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank"),
    copies_share_id=False,
    may_hide_labels=True,
)
DIALECTS = {
    each.name: each
    for each in (SUPERSET, SMG, OLD, RC2, RC0, VLLM, SGLANG_NATIVE, VLLM_NATIVE, SGLANG_HTTP)
}


def named(name: object) -> Dialect:
    if not isinstance(name, str) or name not in DIALECTS:
        raise ValueError(
            f"protocol must be None or one of {', '.join(DIALECTS)}, got {shown(name)}"
        )
    return DIALECTS[name]
