"""What the engine is asked to do. Codecs validate these before they build them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .conditioning import PLAIN, Conditioning

# Takes the back end's row of logits and the output so far. Returns a new row, or None if it
# changed that one.
Processor = Callable[[Any, Sequence[int]], Any]


class Constraint(Protocol):
    """A place in a grammar. A request holds the start, which its samples copy."""

    allowed: bytes  # A bit for each token id, lowest first.
    must_end: bool  # Only the end of the sequence is allowed,
    ended: bool  # or it has come.

    @property
    def is_throttled(self) -> bool:
        """Its last token took so long that others should have the next steps."""

    def copy(self) -> "Constraint": ...

    def advance(self, token_id: int) -> str | None:
        """Returns why it cannot go on, if so."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How logits become a token. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    penalises_prompt: bool = False  # Whether the repetition penalty sees the prompt too.
    bias_first: bool = False  # Bias, repetition, then the other penalties; or the reverse.
    renormalises: bool = False  # top_p is a share of what top_k and min_p leave, not of all.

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
    strings_before_min: bool = True  # Whether a string may end a sample below its minimum.
    strings_see_special_tokens: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """What to report beside a token's own logprob."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    raw: bool = False  # Read under the constraint alone: before bias, penalties and temperature.


@dataclass(slots=True)
class PromptKv:
    """What another engine exported. It is not read once the request has started."""

    data: bytes | bytearray
    cached_tokens: int  # To report: that engine's.
    weights_epoch: int  # The importing engine's, when the two had the same weights.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Request:
    """One prompt and its n samples. Compared by identity, since callers reuse ids."""

    request_id: str
    prompt: tuple[int, ...]
    seed: int = 0
    consecutive_seeds: bool = False  # Sample i draws as sample 0 would with seed + i.
    n: int = 1
    # If not, it ends with the prompt, and reports the one vector that the model pools from it.
    generates: bool = True
    priority: int = 0  # Higher runs first.
    conditioning: Conditioning = PLAIN
    constraint: Constraint | None = None
    processor: Processor | None = None
    # Sample i says entry i, and the list repeats. Each then ends, unless a stop came first.
    forced_outputs: tuple[tuple[int, ...], ...] = ()
    # The output opens with a thinking block that this text closes. The constraint starts after it.
    reasoning_end: str | None = None
    hidden_states: bool = False
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    logprobs: Logprobs | None = None
    # Prompt positions from here on are scored, each given everything before it.
    score_prompt_from: int | None = None
    prompt_top: int = 0  # Top logprobs at each of them.
    # Tokens per update after the first; None reports a sample only when it ends.
    stream_interval: int | None = None
    # Both cover the prompt but for its last token, which has to run for its logits anyway.
    exports_kv: bool = False
    imported_kv: PromptKv | None = None

    def token_limit(self, max_length: int) -> int:
        """The most tokens that a sample gets, where prompt plus output may reach `max_length`."""
        room, wanted = max_length - len(self.prompt), self.stopping.max_new_tokens
        return room if wanted is None else min(wanted, room)
