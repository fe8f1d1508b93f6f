"""What each kind of ops provides. The others are tested against `torch_ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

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


class RmsNorm(NamedTuple):
    weight: Tensor
    eps: float


# This is an op whose result only a product reads: a norm, or the gate with this activation.
Prelude = RmsNorm | Literal["silu", "gelu"]


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`, or add that to `add_to` in place and return the sum."""

    def matrix(self) -> Tensor:
        """Return the weights as given, in a type that is exact for them. It may not be a copy."""


class Embedding(Protocol):
    def lookup(self, token_ids: Tensor) -> Tensor: ...

    def matrix(self) -> Tensor: ...

    def as_linear(self) -> Linear:
        """Return the output head of a model that ties it to this table."""


class Expert(NamedTuple):
    """An MLP without biases, whose gate is `silu_gate`."""

    gate_up: Linear
    down: Linear


class Experts(Protocol):
    def __call__(
        self, x: Tensor, logits: Tensor, top_k: int, renormalises: bool, add_to: Tensor
    ) -> Tensor:
        """Add each row's best experts to `add_to`, and return their ids, [rows, top_k], best first.

        Each counts by the softmax of `logits`, which with `renormalises` is over the chosen only.
        """


class Attention(Protocol):
    """One batch's view of the cache."""

    def rotate_and_store(
        self, layer: int, qkv: Tensor, qk_norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        """Norm and rotate queries and keys, cache keys and values, and return the queries."""

    def attend(self, layer: int, queries: Tensor, window: int | None) -> Tensor:
        """Compute causal attention over each span's pages, [tokens, heads * head_dim]."""


class KvCache(Protocol):
    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None: ...

    def read(self, slots: Tensor) -> Tensor:
        """Return the slots' KV as [slot, layer * (keys then values) * kv head * head_dim]."""

    def write(self, slots: Tensor, rows: Tensor) -> None: ...

    def attention(self, batch: Batch, rope_table: Tensor) -> Attention: ...


class Ops(Protocol):
    """Loads weights into a device's preferred layout, and computes with them."""

    name: str
    device: torch.device
    dtype: torch.dtype  # Activations and the KV cache have this type.
    keeps_q8: bool  # If set, `linear` and `embedding` also take the packed matrices of `q8`.
    weight_bytes: int  # Everything loaded so far takes this many bytes.

    def vector(self, weight: Tensor) -> Tensor: ...

    def linear(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Linear:
        """Make one layer that joins the outputs of these [outputs, inputs] matrices, in order."""

    def embedding(self, weight: Tensor) -> Embedding: ...

    def experts(self, experts: Sequence[Expert]) -> Experts:
        """Make one layer's mixture from products that `linear` made."""

    def overwriter(
        self, layer: Linear | Embedding, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()
    ) -> Callable[[], None] | None:
        """Return a function that writes new weights into a layer, and needs no memory for it.

        None means that the layout depends on the weights, so that a new layer has to be made.
        """

    def kv_cache(self, shape: KvShape) -> KvCache: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def project(
        self, before: Prelude, layer: Linear, x: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        """Return the bits of `layer(run_prelude(self, before, x), add_to)`, in one op if it can."""

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        """Return `silu(first half) * second half` of each row."""

    def gelu_gate(self, gate_up: Tensor) -> Tensor:
        """Do as `silu_gate`, with the approximation of GELU by tanh."""

    def add_rms_norm(self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor) -> Tensor:
        """Add the norm of `x` to `add_to` in place, and return the sum. It may overwrite `x`."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """Multiply `x` in place, by the factor as rounded to the type of `x`, and return it."""

    def log_softmax(self, logits: Tensor, temperatures: Sequence[float]) -> Tensor:
        """Return the log-softmax of each float32 row divided by its temperature."""

    def draw(
        self, logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]
    ) -> Tensor:
        """Draw a token id for each row, after top_k, top_p and min_p. See `Pick.uniform`."""

    def top(self, values: Tensor, count: int) -> Tensor:
        """Return the columns of each row's largest values, best first. Lower columns win ties."""


def run_prelude(ops: Ops, prelude: Prelude, x: Tensor) -> Tensor:
    if isinstance(prelude, RmsNorm):
        return ops.rms_norm(x, prelude.weight, prelude.eps)
    return ops.gelu_gate(x) if prelude == "gelu" else ops.silu_gate(x)
