"""What the admin clients take and return in a training loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

__all__ = ["PauseMode", "Settings", "State", "Tensors", "Weight"]

Tensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Torch tensors or numpy arrays, by name."""
PauseMode: TypeAlias = Literal["abort", "retract", "in_place"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Weight:
    """One of the server's weights.

    `torch.frombuffer(w.data, dtype=getattr(torch, w.dtype)).view(w.shape)` makes a tensor of it.
    """

    name: str
    dtype: str
    """The type as torch names it, such as "bfloat16"."""
    shape: tuple[int, ...]
    data: bytearray = field(repr=False)
    """The values are little-endian and row-major."""


class Settings(TypedDict, total=False):
    """What can change at run time: the keywords of `set_state`."""

    max_running_requests: int
    """A step runs at most this many samples."""
    max_queued_requests: int
    """At most this many requests may wait."""
    chunked_prefill_size: int
    """A step reads at most this many prompt tokens."""
    step_delay_s: float
    """The engine waits this long before each step."""
    log_level: str
    """The level is "debug", "info", "warning" or "error", for all workers of the process."""


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """A worker between two steps."""

    settings: Settings
    """Every setting is here, so that `set_state(**state.settings)` puts them back."""
    running: int
    """This many samples are running."""
    waiting: int
    """This many samples wait for a place to run."""
    retracted: int
    """This many of the waiting samples have run before."""
    preparing: int
    """This many requests wait for their grammar, images or KV to be prepared."""
    page_size: int
    total_pages: int
    used_pages: int
    """Requests are using this many pages."""
    cached_pages: int
    """The prefix cache's tree has this many pages, in use or not."""
    steps: int
    is_paused: bool
    weights_released: bool
    kv_cache_released: bool
    weight_version: str
