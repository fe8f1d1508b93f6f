"""What one message of a generation means, whichever protocol carried it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sglang_scheduler.types import PromptLogprob, TokenLogprob


@dataclass(frozen=True, slots=True)
class Finish:
    """How a sample ended, and what the server reports only then."""

    reason: str
    matched_stop: int | str | None = None
    next_token_logprobs: dict[int, float] = field(default_factory=dict)
    reasoning_tokens: int = 0
    hidden_states: list[list[float]] = field(default_factory=list)
    weight_versions: Sequence[str] = ()
    routed_experts: list[list[int]] = field(default_factory=list)


@dataclass(slots=True)  # Freezing it would triple the cost of making one, once for each message.
class Update:
    """What one sample gained. A codec reports each token and each character exactly once."""

    index: int
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    prompt_tokens: int
    cached_tokens: int
    prompt_logprobs: list[PromptLogprob] | None
    finish: Finish | None
    text: str = ""
    """The new text, if `Codec.sends_text` says so. Stop strings in it are still trimmed."""
