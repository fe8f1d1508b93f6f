"""What a protocol has and what it promises, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sglang_scheduler._conformance.verdicts import Skipped


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """The rules that one protocol is judged by.

    Only differences by design belong here. An engine's bug is left for a check to report.
    """

    name: str
    services: tuple[str, ...]
    """The gRPC services that a server of this protocol reports as healthy."""
    lacks: frozenset[str] = frozenset()
    """What the protocol has no place for. A check that needs one of these is skipped.

    The names are those of `Request.features`, and for replies "echoed_request_id",
    "eos_token_ids", "input_limit", "settings", "uptime_s" and "cache_flush". A protocol whose every
    call streams lacks "unstreamed_replies", one whose completes count no tokens "final_counts", one
    that never says what stopped a sample "matched_stop", and one without gRPC "keepalive_pings".
    The rest are rules: "zero_defaults", that a sampling value of 0 is unset; "item_refusals", that
    a batch outlives a bad item; and "required_request_id".
    """
    risky: frozenset[str] = frozenset()
    """What is known to crash some engines: features of a valid request, or "unknown_token"."""
    carries_text: bool = False
    """Whether a prompt may be text, and replies have text beside their ids."""
    takes_batches: bool = False
    """Whether one request may hold several prompts."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The protocol's name for each field that the checker calls something else."""
    validates_requests: bool
    """Whether its servers refuse bad values. If not, such a value may crash the engine."""
    has_placeholder_eos: bool = False
    """Whether its servers may report a made-up EOS id, so that the tokenizer's is used."""
    ids_are_labels: bool = False
    """Whether the engine keeps requests apart by ids of its own, so that it may serve any id."""
    samples_have_own_ids: bool = False
    """Whether each of several samples answers under an id of its own, and not the request's."""
    reserved_tokens: int
    """How far prompt plus output may go past the longest prompt that the server reports.

    Where it reports only its context, the longest prompt is taken to be so much shorter.
    """
    refuses_excess_tokens: bool = False
    """Whether a limit that overruns the context is an error. If not, the output is cut."""
    refuses_several_samples: bool = False
    """Whether a protocol that lacks "n" has the field all the same, and allows only 1."""
    refuses_zero_tokens: bool
    """Whether a limit of 0 is an error. If not, such a request only reads the prompt."""
    has_raw_logprobs: bool
    """Whether logprobs come before bias, penalties and temperature, and not after them."""
    rows_open_with_chosen_token: bool
    """Whether a top row begins with the sampled token, however unlikely that was."""
    names_matched_eos: bool
    """Whether a sample that ends on the model's main EOS token must say what matched."""
    ignore_eos_disables_stop_tokens: bool
    chunks_count_running_total: bool
    """Whether a chunk counts all of its sample's tokens so far, and not only its own."""

    def name_of(self, field_name: str) -> str:
        return self.field_names.get(field_name, field_name)

    def lacking(self, what: str) -> Skipped:
        """Make the reason to skip a check that needs `what`."""
        return Skipped(f"the {self.name} protocol has no {what}")
