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
    """As a tensor: `torch.frombuffer(w.data, dtype=getattr(torch, w.dtype)).view(w.shape)`."""

    name: str
    dtype: str
    """As torch names it, such as "bfloat16"."""
    shape: tuple[int, ...]
    data: bytearray = field(repr=False)
    """Little-endian and row-major."""


class Settings(TypedDict, total=False):
    """What can change at run time: the keywords of `set_state`."""

    max_running_requests: int
    """Most samples in a step."""
    max_queued_requests: int
    """Most requests that may wait."""
    chunked_prefill_size: int
    """Most prompt tokens in a step."""
    step_delay_s: float
    """Seconds to wait before each step."""
    log_level: str
    """ "debug", "info", "warning" or "error", for all workers of the process."""


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """A worker between two steps."""

    settings: Settings
    """All of them, so that `set_state(**state.settings)` puts them back."""
    running: int
    """Samples that hold a running place."""
    waiting: int
    """Samples that wait for one."""
    retracted: int
    """Those of them that have run before."""
    preparing: int
    """Requests whose grammar, images or KV are being prepared."""
    page_size: int
    total_pages: int
    used_pages: int
    """Pages that requests hold."""
    cached_pages: int
    """Pages in the prefix cache's tree, held or not."""
    steps: int
    is_paused: bool
    weights_released: bool
    kv_cache_released: bool
    weight_version: str
