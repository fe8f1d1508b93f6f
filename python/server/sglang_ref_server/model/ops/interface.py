"""What a back end provides. `torch_ops` is the definition that the others are tested against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...engine.request import Sampling
from ..batch import Batch


@dataclass(frozen=True, slots=True, kw_only=True)
class KvShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    page_count: int
    page_size: int


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, or `add_to` with that added in place."""

    def matrix(self) -> Tensor:
        """The weights as they were given, in a type that holds them exactly. Maybe not a copy."""


class Embedding(Protocol):
    def lookup(self, token_ids: Tensor) -> Tensor: ...

    def matrix(self) -> Tensor: ...

    def as_linear(self) -> Linear:
        """The output head of a model that ties it to this table."""


class Attention(Protocol):
    """One batch's view of the cache."""

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        """Norm and rotate queries and keys, cache keys and values, and return the queries."""

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        """Causal attention over each span's pages, [tokens, heads * head_dim]."""


class KvCache(Protocol):
    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None: ...

    def read(self, slots: Tensor) -> Tensor:
        """[slot, layer * (keys then values) * kv head * head_dim]"""

    def write(self, slots: Tensor, rows: Tensor) -> None: ...

    def attention(self, batch: Batch, rope_table: Tensor) -> Attention: ...


class Ops(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # Of activations and the KV cache.
    weight_bytes: int  # Held by everything loaded so far.

    def vector(self, weight: Tensor) -> Tensor: ...

    def linear(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Linear:
        """One layer whose outputs are those of the given [outputs, inputs] matrices, in order."""

    def embedding(self, weight: Tensor) -> Embedding: ...

    def kv_cache(self, shape: KvShape) -> KvCache: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        """`silu(first half) * second half` of each row."""

    def log_softmax(self, logits: Tensor, temperatures: Sequence[float]) -> Tensor:
        """Of each float32 row divided by its temperature."""

    def draw(
        self, logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]
    ) -> Tensor:
        """A token id per row, after top_k, top_p and min_p. See `Pick.uniform`."""

    def top(self, values: Tensor, count: int) -> Tensor:
        """The columns of each row's largest values, best first; the lower column wins a tie."""
