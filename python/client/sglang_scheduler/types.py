"""What the clients give back."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from sglang_scheduler._brief import brief
from sglang_scheduler._json import plain, restored

Prompt: TypeAlias = str | Sequence[int]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A generated token and its natural-log probability, which may be -inf."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The `top_logprobs` likeliest tokens at this position, best first."""
    requested: dict[int, float]
    """The tokens of `token_ids_logprob` at this position."""
    text: str | None = None
    """The token alone, if the call decodes. Part of a character shows as U+FFFD."""


@dataclass(frozen=True, slots=True)
class PromptLogprob:
    """A prompt token and its natural-log probability given the tokens before it."""

    token_id: int
    logprob: float | None
    """This is None for the first token, as nothing precedes it."""
    top: dict[int, float]
    """The `top_logprobs` likeliest tokens at this position, best first."""
    text: str | None = None
    """The token alone, if the call decodes. Part of a character shows as U+FFFD."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call that the model makes to one of the chat's tools."""

    name: str
    arguments: dict[str, Any]
    index: int
    """Its place among the sample's calls."""
    id: str = field(compare=False)
    """The client makes this up, for the `tool_call_id` of the answer."""


@dataclass(frozen=True, slots=True)
class Delta:
    """What sample `index` gained. A sample's deltas add up to its `Completion`."""

    index: int
    token_ids: list[int]
    text: str | None
    """Whole characters that belong to no stop string, so it can lag behind `token_ids`."""
    logprobs: list[TokenLogprob]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    """Each call that has grown, with all its arguments so far. One that is never finished is not
    among the `Completion`'s."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """One whole sample."""

    index: int
    token_ids: list[int]
    """Every generated token, including the one that stopped the sample."""
    text: str | None
    """The text is None unless the call decodes: see `GenerateOptions.decode`."""
    finish_reason: str | None
    """This is usually "stop", "length" or "abort". It is None only in an error's `partial`."""
    matched_stop: int | str | None
    """The token id or the stop string that ended the sample, if the server named one."""
    logprobs: list[TokenLogprob]
    """The list has one entry for each token, or is empty if none were asked for."""
    next_token_logprobs: dict[int, float]
    """With `max_new_tokens=0`, the tokens of `token_ids_logprob` right after the prompt."""
    reasoning: str | None = None
    """A chat's thinking block, which `text` leaves out."""
    reasoning_tokens: int = 0
    """The thinking block's tokens, with `require_reasoning` or a constrained chat that opens it."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    hidden_states: list[list[float]] = field(default_factory=list)
    """A vector for each position that the model ran, if asked for."""
    routed_experts: list[list[int]] = field(default_factory=list)
    """A row for each such position, if asked for. It has each layer's `top_k` experts in turn."""
    _parse: Any = field(default=None, repr=False, compare=False)

    def __repr__(self) -> str:
        return brief(self)

    @property
    def parsed(self) -> Any:
        """The value that `json_schema` asked for; None without one, or if it was cut short."""
        is_whole = self.finish_reason == "stop" and not isinstance(self.matched_stop, str)
        return self._parse(self.text) if self._parse and self.text and is_whole else None

    def to_message(self) -> dict[str, Any]:
        """Return this sample as the assistant's turn in the next call's `messages`."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Token counts of a request. The prompt counts once, however many samples share it."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateResult:
    """Everything that a request produced."""

    request_id: str
    completions: list[Completion]
    """The samples, in index order."""
    prompt_logprobs: list[PromptLogprob]
    """The list has one entry for each prompt token, or is empty if none were asked for."""
    usage: Usage
    weight_versions: list[str] = field(default_factory=list)
    """The versions of the weights that made it, in order. Empty if the server did not say."""

    def __repr__(self) -> str:
        return brief(self)

    def to_dict(self) -> dict[str, Any]:
        """Return values for strict JSON: -inf becomes the lowest float32, and keys become text."""
        try:
            values: dict[str, Any] = plain(self)
        except RecursionError:
            raise ValueError("the arguments of a tool call are nested too deeply") from None
        return values

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> GenerateResult:
        """Undo `to_dict`, or read the `result` of a `batch` record. `parsed` is not restored."""
        result: GenerateResult = restored(cls, values, "result")
        return result

    @classmethod
    def from_json(cls, text: str | bytes) -> GenerateResult:
        """Undo `to_json`. Raise ValueError if the text holds anything else."""
        try:
            return cls.from_dict(json.loads(text))
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """How likely a continuation is after its context."""

    logprob: float
    tokens: list[PromptLogprob]
    is_greedy: bool

    def __repr__(self) -> str:
        return brief(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranked:
    """A document that `rerank` has scored, and its index in the list that was given."""

    index: int
    document: str
    score: float
    """The model's raw score. Higher is more relevant."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Classification:
    """A classifier's likeliest label for one input, and the probability of each label."""

    label: str
    probabilities: dict[str, float]
    scores: list[float]
    """The model's raw score for each class."""
