"""What a server answered, in no protocol's terms.

An adapter copies what was sent and mends nothing. Lists that should be equally long are kept
apart, so that a check can find that they are not.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class TopRow:
    """Some candidates for one position, with their logprobs."""

    ids: list[int]
    values: list[float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprobs:
    """The logprobs of output tokens. Each list has an entry for each token, or is empty."""

    ids: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    top_rows: list[TopRow] = field(default_factory=list)
    named_rows: list[TopRow] = field(default_factory=list)
    """The rows of the tokens in `Request.token_ids_logprob`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores:
    """The logprobs of prompt tokens. The first has no value, and its top row is empty."""

    ids: list[int] = field(default_factory=list)
    values: list[float | None] = field(default_factory=list)
    top_rows: list[TopRow] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """A chunk, which has a streamed sample's new tokens, or a complete, which ends a sample.

    If a protocol's last message does both, its adapter makes two replies of that message.
    """

    kind: Literal["chunk", "complete", "refusal"] | None
    """A refusal ends one item of a batch. None stands for a message that is none of these."""
    request_id: str = ""
    index: int = 0
    ids: list[int]
    text: str = ""
    logprobs: Logprobs = field(default_factory=Logprobs)
    scores: Scores = field(default_factory=Scores)
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    finish_reason: str = ""
    """A complete should say "length", "stop" or "abort"."""
    matched: int | str | None = None
    """The token or the string that stopped the sample."""
    so_far: "Reply | None" = None
    """If frames repeat the sample from its start: the whole frame that this chunk was cut from."""
    is_joined: bool = False
    """Whether the adapter joined this complete's tokens from chunks, since no message had all."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    values: list[float]
    dimensions: int
    """The length that the server states."""
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Answer:
    """A yes or a no, with the server's explanation."""

    success: bool
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelInfo:
    name: str
    """The served name, or else the path."""
    generates: bool
    input_limit: int
    """The longest prompt, in tokens. It is 0 if the server does not tell."""
    context_length: int
    vocab_size: int = 0
    eos_token_ids: list[int] = field(default_factory=list)
    json_fields: dict[str, str] = field(default_factory=dict)
    """The text of each field that should contain a JSON object, by the protocol's own name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    kind: str
    uptime_s: float
    active_requests: int
    settings: dict[str, str] = field(default_factory=dict)
    """The launch settings whose values are text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The requests and the memory of one data-parallel rank."""

    running: int
    waiting: int
    total_requests: int
    token_usage: float


@dataclass(frozen=True, slots=True)
class TokenizerBundle:
    data: bytes
    sha256: str | None
    """The digest in the last piece. It is None if no piece came."""
