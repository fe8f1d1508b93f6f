"""What callers pass to the clients."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from sglang_scheduler.types import GenerateResult

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Many: TypeAlias = list[str] | tuple[str, ...] | Sequence[Sequence[int]]


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`. Sampling keywords have SGLang's names."""

    n: int
    """How many samples to draw. Default 1."""
    max_new_tokens: int | None
    """The most tokens in a sample. Default 128. None runs until the context is full, and 0 only
    reads the prompt."""
    min_new_tokens: int
    """EOS and `stop_token_ids` cannot be drawn before this many tokens. Default 0."""
    temperature: float
    """The logits are divided by this. Default 1; 0 is greedy."""
    top_p: float
    """Draw from the likeliest tokens that together have this probability. Default 1 (off)."""
    top_k: int
    """Draw from this many of the likeliest tokens. Default -1 (off)."""
    min_p: float
    """Leave out tokens below this share of the likeliest one's probability. Default 0 (off)."""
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
    """Return each chosen token's logprob. The next four options imply it."""
    top_logprobs: int
    """Also return this many of the likeliest tokens at each position. Default 0."""
    token_ids_logprob: Sequence[int] | None
    """Also return these tokens' logprobs at each output position."""
    prompt_logprobs: bool
    """Also score the prompt. Default False."""
    prompt_logprobs_from: int | None
    """Score the prompt from this position only, so that the part before can come from the cache."""
    regex: str | None
    """The whole output matches this. At most one of the four constraints may be given."""
    json_schema: Mapping[str, Any] | str | type | None
    """A JSON Schema, its text, or a pydantic model. Fills `Completion.parsed`."""
    ebnf: str | None
    """A GBNF grammar whose start rule is `root`."""
    structural_tag: Mapping[str, Any] | str | None
    """Triggers and tags, or their JSON text."""
    lora_id: str | None
    """Generate with this adapter, which the server has loaded."""
    priority: int | None
    """Higher runs first. Any but 0 raises `UnsupportedError` if the server has no priorities."""
    cache_salt: str | None
    """Shares cached prefixes only with equal salts. Raises `UnsupportedError` likewise."""
    images: Sequence[bytes | str | os.PathLike[str]] | None
    """Bytes, URLs or `Path`s: one for each image token. Raises `UnsupportedError` likewise."""
    hidden_states: bool
    """Fill `Completion.hidden_states`. Default False."""
    routed_experts: bool
    """Fill `Completion.routed_experts`. Default False."""
    routed_experts_from: int | None
    """Return them from this position of the prompt on. -1 is its last. Implies the above."""
    input_embeds: Sequence[Sequence[float]] | None
    """A vector for each prompt token, in place of its embedding, or one row that joins them."""
    logit_processor: str | None
    """A processor that the server's operator registered. It gets `custom_params`."""
    require_reasoning: bool
    """The output opens inside a thinking block, and any constraint starts after that."""
    request_fields: Mapping[str, Any] | None
    """Further fields of GenerateRequest, such as `mm_inputs` or `data_parallel_rank`."""
    metadata: Mapping[str, str] | None
    """gRPC metadata for this call, beside the client's."""
    decode: bool | None
    """Whether to fill `text`. By default it is filled for a text prompt, a chat or a schema."""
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


class ChatOptions(GenerateOptions, total=False):
    """The keywords of `chat` and `stream_chat`."""

    tools: Sequence[Mapping[str, Any]] | None
    """Functions, as OpenAI's API takes them."""
    tool_choice: str | Mapping[str, Any] | None
    """The choice is "auto" (the default), "none", "required", or one tool by name."""
    template_variables: Mapping[str, object] | None
    """The chat template gets these variables, such as `{"enable_thinking": False}`."""
    chat_template: str | None
    """Jinja text to use in place of the model's template, or the name of one that the model has."""
    continue_final_message: bool | str
    """The reply goes on from the last message's content, or from the field that this names."""
    tool_parser: str | None
    """SGLang's name for the format of the model's calls. By default its template shows that."""
    reasoning_parser: str | None
    """SGLang's name for the format of the model's reasoning, with the same default."""


class TurnOptions(GenerateOptions, total=False):
    """The keywords of a session's `generate` and `stream`."""

    after: GenerateResult | str | None
    """The turn to continue, or its request id. Its prompt and output go before the new prompt."""
    drop_previous_output: bool
    """That turn's output is left out."""
    offset: int | None
    """Only so many tokens of the history are kept. A negative count drops so many from its end."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Tls:
    """PEM files for TLS. Without `ca_file`, gRPC's own roots are trusted."""

    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    """With `key_file`, the client's identity for mutual TLS."""
    key_file: str | os.PathLike[str] | None = None
