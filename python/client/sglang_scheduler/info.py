"""What a server says about itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict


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

    A field is None where SGLang's own servers send only a placeholder.
    """

    model_path: str
    tokenizer_path: str
    served_model_name: str
    model_type: str
    architectures: list[str]
    weight_version: str
    is_generation: bool
    supports_vision: bool | None
    vocab_size: int | None
    max_context_length: int | None
    max_req_input_len: int
    """The longest prompt that the server accepts."""
    eos_token_ids: list[int] | None
    bos_token_id: int | None
    pad_token_id: int | None
    num_labels: int
    labels: dict[int, str]
    """A classifier's labels, by the number of the class."""
    default_sampling: dict[str, float]
    """The model's own generation defaults. The clients do not apply them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerInfo:
    """A server's settings and state. The schema describes each field."""

    server_args: dict[str, Any]
    scheduler_info: dict[str, Any]
    active_requests: int
    is_paused: bool
    last_receive_timestamp: float
    uptime_seconds: float
    sglang_version: str
    server_type: str
    max_total_num_tokens: int

    @property
    def extensions(self) -> list[str]:
        """What the server offers beyond the protocol."""
        listed = self.scheduler_info.get("extensions")
        return listed if isinstance(listed, list) else []


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """The load of one data-parallel rank. A section is None if the server left it out."""

    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_total_reqs: int
    num_used_tokens: int
    num_waiting_uncached_tokens: int
    max_total_num_tokens: int
    max_running_requests: int
    token_usage: float
    gen_throughput: float
    cache_hit_rate: float
    utilization: float
    memory: dict[str, float] | None
    speculative: dict[str, float] | None
    lora: dict[str, float] | None
    disaggregation: dict[str, Any] | None
    queues: dict[str, int] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraAdapter:
    """An adapter that the server has loaded."""

    lora_id: str
    lora_name: str
    lora_path: str
    pinned: bool


class ProfileOptions(TypedDict, total=False):
    """The fields of StartProfileRequest."""

    output_dir: str
    start_step: int
    num_steps: int
    activities: Sequence[str]
    with_stack: bool
    record_shapes: bool
    profile_by_stage: bool


@dataclass(frozen=True, slots=True)
class BlockStored:
    """A block of tokens has entered the prefix cache, after the block `parent_hash`."""

    block_hash: int
    parent_hash: int | None
    token_ids: list[int]
    lora_name: str | None
    cache_salt: str | None


@dataclass(frozen=True, slots=True)
class BlockRemoved:
    """A block has left the prefix cache."""

    block_hash: int


@dataclass(frozen=True, slots=True)
class CacheCleared:
    """The prefix cache has been emptied."""


@dataclass(frozen=True, slots=True)
class KvBatch:
    """Changes to the prefix cache, to be applied in order."""

    sequence_number: int
    timestamp: float
    events: list[BlockStored | BlockRemoved | CacheCleared]
    is_snapshot: bool
