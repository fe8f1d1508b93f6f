"""What one Generate message means, whichever protocol carried it."""

from dataclasses import dataclass, field

from sglang_scheduler.types import PromptLogprob, TokenLogprob


@dataclass(frozen=True, slots=True)
class Finish:
    reason: str
    matched_stop: int | str | None = None
    next_token_logprobs: dict[int, float] = field(default_factory=dict)
    reasoning_tokens: int = 0
    hidden_states: list[list[float]] = field(default_factory=list)


@dataclass(slots=True)  # Not frozen: that triples the cost of making one, once per message.
class Update:
    """News of one sample. A codec reports each token exactly once."""

    index: int
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    prompt_tokens: int
    cached_tokens: int
    prompt_logprobs: list[PromptLogprob] | None
    finish: Finish | None
