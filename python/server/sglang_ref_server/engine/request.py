"""What the engine is asked to do. The engine trusts these values, so callers validate first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .conditioning import PLAIN, Conditioning

# A processor takes the back end's row of logits and the output so far. It returns a new row,
# or None if it changed the row in place.
Processor = Callable[[Any, Sequence[int]], Any]


class Constraint(Protocol):
    """A position in a grammar. A request carries the start, which each of its samples copies."""

    allowed: bytes  # The mask has a bit for each token id, lowest first.
    must_end: bool  # Only an end-of-sequence token is allowed now.
    ended: bool  # The last token was an end-of-sequence token.

    @property
    def is_throttled(self) -> bool:
        """Whether the last mask took so long that other samples should have the next steps."""

    def copy(self) -> "Constraint": ...

    def advance(self, token_id: int) -> str | None:
        """Take the next token. Return the reason if the constraint cannot go on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How logits become a token. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0  # A temperature of 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    penalises_prompt: bool = False  # If set, the repetition penalty sees the prompt too.
    # If set, the order is bias, repetition penalty, other penalties. Otherwise it is the reverse.
    bias_first: bool = False
    # If set, top_p is a share of what top_k and min_p leave, not of the whole distribution.
    renormalises: bool = False
    # A step in which every sample has this set runs at temperature 0, which changes its logprobs.
    greedy_in_batch: bool = False

    @property
    def penalises(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1 or self.min_p > 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Stopping:
    """When a sample ends. The engine's own length limit applies as well."""

    max_new_tokens: int | None = None
    token_ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    min_new_tokens: int = 0
    banned_before_min: frozenset[int] = frozenset()
    banned_before_constraint: frozenset[int] = frozenset()  # These are banned while it thinks.
    strings_before_min: bool = True  # If set, a stop string may end a sample before min_new_tokens.
    strings_see_special_tokens: bool = True
    strings_see_stop_token: bool = True  # If set, a stop string may end in a stop token's text.
    # If one token completes several strings, the first to end is matched, not the first listed.
    earliest_string_wins: bool = False
    holds_partial_match: bool = True  # If set, updates wait while a stop string may have begun.
    # If unset, only `token_ids` end a sample, and it goes on freely after its constraint's EOS.
    ends_with_constraint: bool = True
    # If set, the constraint ends a sample only after one more token, which is drawn freely.
    ends_late_with_constraint: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """What to report beside a token's own logprob."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    # Raw logprobs are read under the constraint alone, before bias, penalties and temperature.
    raw: bool = False
    ranks: bool = False


@dataclass(slots=True)
class PromptKv:
    """A prompt's KV from another engine or the disk. It is not read once the request starts."""

    data: bytes | bytearray
    # Updates report this count, which is the exporting engine's. With None, the KV is from the
    # disk, and what is used of it counts as cached.
    cached_tokens: int | None
    # In this epoch of the importing engine, the two engines had the same weights.
    weights_epoch: int
    start: int = 0  # The data begins at this position.


@dataclass(slots=True, eq=False)
class Claim:
    """A call's right to running places while nothing is computed for it."""

    places: int
    has_ended: bool = False  # Only the engine's thread reads and sets this.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Request:
    """One prompt and its n samples. Requests compare by identity, since callers reuse ids."""

    request_id: str
    prompt: tuple[int, ...]
    seed: int = 0
    consecutive_seeds: bool = False  # If set, sample i draws as sample 0 would with seed + i.
    n: int = 1
    # A request that does not generate ends with its prompt, and reports one pooled vector.
    generates: bool = True
    priority: int = 0  # A higher priority runs first.
    conditioning: Conditioning = PLAIN
    constraint: Constraint | None = None
    processor: Processor | None = None
    # Sample i outputs entry i in place of drawn tokens, and the list repeats if n is larger. A
    # sample ends at the end of its entry, unless a stop rule ends it sooner.
    forced_outputs: tuple[tuple[int, ...], ...] = ()
    # The output opens with a thinking block that this text closes. The constraint starts after it.
    reasoning_end: str | None = None
    hidden_states: bool = False
    experts_from: int | None = None  # Each sample reports its routed experts from this position.
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    logprobs: Logprobs | None = None
    # Prompt positions from here on are scored, each given everything before it.
    score_prompt_from: int | None = None
    prompt_top: int = 0  # Each scored position reports this many top logprobs.
    prompt_token_ids: tuple[int, ...] = ()  # It also reports the logprobs of these tokens.
    prompt_ranks: bool = False
    reads_cache: bool = True  # If unset, the whole prompt is computed. Others may still reuse it.
    # An update is due at the first token, and then at this interval in tokens. With None, a
    # sample reports only when it ends.
    stream_interval: int | None = None
    reports_arrival: bool = False  # An update without tokens tells that it is in the queue.
    # Exported and imported KV leave out the prompt's last token, because the importing engine has
    # to run that token for its logits anyway.
    exports_kv: bool = False
    imported_kv: PromptKv | None = None
    # If this claim has places, the request takes them over. Otherwise the claim gets the request's
    # places when that has finished, and while it is parked.
    claim: Claim | None = None

    @property
    def reusable_prompt(self) -> int:
        """How many tokens may come from a cache at the start. It has no logits or hidden states."""
        if not self.reads_cache or (self.hidden_states and self.generates):
            return 0
        return (len(self.prompt) if self.score_prompt_from is None else self.score_prompt_from) - 1

    def token_limit(self, max_length: int) -> int:
        """The most tokens that a sample gets, where prompt plus output may reach `max_length`."""
        room, wanted = max_length - len(self.prompt), self.stopping.max_new_tokens
        return room if wanted is None else min(wanted, room)
