"""What callers pass to the clients and get back from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`. Sampling keywords have SGLang's names."""

    n: int
    """How many samples to draw. Default 1."""
    max_new_tokens: int | None
    """Default 128. None runs until the context is full; 0 only reads the prompt."""
    min_new_tokens: int
    """EOS and `stop_token_ids` cannot be drawn before this many tokens. Default 0."""
    temperature: float
    """Default 1; 0 is greedy."""
    top_p: float
    """Default 1, which is off."""
    top_k: int
    """Default -1, which is off."""
    min_p: float
    """Default 0, which is off."""
    frequency_penalty: float
    """Subtracted from a logit once for each time its token was generated. Default 0."""
    presence_penalty: float
    """Subtracted from the logit of each token generated so far. Default 0."""
    repetition_penalty: float
    """Scales down the logit of each token generated so far. Default 1, which is off."""
    logit_bias: Mapping[int, float] | None
    """Added to the logits of these token ids."""
    seed: int | None
    """Makes each sample repeatable. Raises `UnsupportedError` if the server cannot."""
    stop: str | Sequence[str] | None
    """A sample ends once its text holds one of these."""
    stop_token_ids: Sequence[int] | None
    """A sample ends on one of these, as on EOS."""
    ignore_eos: bool
    """Go on past EOS and `stop_token_ids`. Default False."""
    logprobs: bool
    """Return each chosen token's logprob. The next three options imply it."""
    top_logprobs: int
    """Also return this many of the likeliest tokens at each position. Default 0."""
    token_ids_logprob: Sequence[int] | None
    """Also return these tokens' logprobs at each output position."""
    prompt_logprobs: bool
    """Also score the prompt. Default False."""
    decode: bool | None
    """Whether to fill `text`. By default it is filled when the prompt is text."""
    skip_special_tokens: bool
    """Leave special tokens out of `text`. Default True."""
    spaces_between_special_tokens: bool
    """Put a space between adjacent special tokens that `text` shows. Default True."""
    no_stop_trim: bool
    """Keep the stop string or stop token in `text`. Default False."""
    stream_interval: int | None
    """Tokens per streamed message. By default the server chooses."""
    custom_params: Mapping[str, object] | None
    """JSON values for the server's own extensions."""
    request_id: str | None
    """The name that `abort` takes. By default a random one."""
    timeout_s: float | None
    """A deadline for the whole call. By default there is none."""


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A generated token and its natural-log probability, which may be -inf."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The `top_logprobs` likeliest tokens at this position, best first."""
    requested: dict[int, float]
    """The tokens of `token_ids_logprob` at this position."""


@dataclass(frozen=True, slots=True)
class PromptLogprob:
    """A prompt token and its natural-log probability given the tokens before it."""

    token_id: int
    logprob: float | None
    """None for the first token: nothing precedes it."""
    top: dict[int, float]
    """The `top_logprobs` likeliest tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class Delta:
    """What sample `index` gained. A sample's deltas add up to its `Completion`."""

    index: int
    token_ids: list[int]
    text: str | None
    """Whole characters that belong to no stop string, so it can lag behind `token_ids`."""
    logprobs: list[TokenLogprob]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """One whole sample."""

    index: int
    token_ids: list[int]
    """Every generated token, including the one that stopped the sample."""
    text: str | None
    """None unless the prompt was text or `decode=True`."""
    finish_reason: str | None
    """Usually "stop", "length" or "abort". None only in `IncompleteStreamError.partial`."""
    matched_stop: int | str | None
    """The token id or the stop string that ended the sample, if the server named one."""
    logprobs: list[TokenLogprob]
    """One for each token, or empty if none were asked for."""
    next_token_logprobs: dict[int, float]
    """With `max_new_tokens=0`, the tokens of `token_ids_logprob` right after the prompt."""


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
    """In index order."""
    prompt_logprobs: list[PromptLogprob]
    """One for each prompt token, or empty if none were asked for."""
    usage: Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Health:
    """A server's verdict on itself. It is truthy when healthy."""

    healthy: bool
    message: str

    def __bool__(self) -> bool:
        return self.healthy


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    """The served model, as the server describes it.

    SGLang's own servers send placeholders for `vocab_size`, `max_context_length`,
    `supports_vision` and the token ids.
    """

    model_path: str
    tokenizer_path: str
    served_model_name: str
    model_type: str
    architectures: list[str]
    weight_version: str
    is_generation: bool
    supports_vision: bool
    vocab_size: int
    max_context_length: int
    max_req_input_len: int
    eos_token_ids: list[int]
    bos_token_id: int
    pad_token_id: int
