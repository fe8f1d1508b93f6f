"""The interface between the scheduler and whatever computes the model."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from .conditioning import PLAIN, Conditioning
from .events import Fault, Token
from .request import Logprobs, Request, Sampling


@dataclass(slots=True)
class Pick:
    """One token to read from the logits at `position`: drawn, or given and only scored."""

    position: int
    sampling: Sampling
    logprobs: Logprobs | None
    given: int | None = None
    # The draw is the first kept token, in id order, whose cumulative share exceeds this.
    uniform: float = 0.0
    # These tokens are penalised, each by its count in the output.
    counts: Mapping[int, int] | None = None
    # These are penalised too, with a count of 0. A request's samples share the one mapping.
    prompt_counts: Mapping[int, int] | None = None
    banned: Collection[int] = ()
    process: Callable[[Any], Any] | None = None  # See request.Processor.
    allowed: bytes | None = None  # See request.Constraint.

    @property
    def alters_logits(self) -> bool:
        bias, counts = self.sampling.logit_bias, self.counts or self.prompt_counts
        return bool(counts or self.banned or bias or self.process or self.allowed)

    def penalised(self) -> Mapping[int, int]:
        """Return every penalised token with its count."""
        counts = self.counts or {}
        return {**self.prompt_counts, **counts} if self.prompt_counts else counts


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. Its pages have the KV of all tokens before `start`."""

    token_ids: Sequence[int]
    start: int
    page_ids: Sequence[int]
    picks: list[Pick]
    conditioning: Conditioning = PLAIN
    vectors_from: int | None = None  # The runner returns vectors from this position on.
    decodes: bool = False  # If set, the span starts at the newest token of an output.
    # If set, the runner returns the KV of every position of the sequence but the span's last.
    exports_kv: bool = False
    # A recurrent model's state after `start` tokens is in this slot, and the runner leaves the
    # state after `end` tokens there. A span that starts at 0 ignores what the slot holds.
    state_slot: int | None = None
    # The runner returns the routed experts from this position on, which may lie before `start`.
    experts_from: int | None = None
    prompt_length: int | None = None  # The tokens from here on are output.
    # Spans with the same edition have the same `page_ids`, but for pages added at the end. So a
    # runner may keep its copy of them. None promises nothing.
    pages_edition: object = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Table(Protocol):
    """Where a sample's KV and state are. The fields mean what those of a `Span` do."""

    page_ids: list[int]
    state_slot: int | None
    edition: object


class DecodeBatch(NamedTuple):
    """The samples that compute their newest token and draw the next, in columns with a row each."""

    requests: Sequence[Request] = ()
    tables: Sequence[Table] = ()
    token_ids: Sequence[int] = ()
    positions: Sequence[int] = ()
    uniforms: Sequence[float] = ()
    # A row that has no pick here needs only its uniform and its request's temperature.
    picks: Mapping[int, Pick] = {}

    def spans(self) -> list[Span]:
        spans = []
        for row, (request, table, token_id, position, uniform) in enumerate(
            zip(
                self.requests,
                self.tables,
                self.token_ids,
                self.positions,
                self.uniforms,
                strict=True,
            )
        ):
            pick = self.picks.get(row) or Pick(position, request.sampling, None, None, uniform)
            span = Span((token_id,), position, table.page_ids, [pick], request.conditioning)
            span.decodes, span.state_slot = True, table.state_slot
            span.prompt_length, span.pages_edition = len(request.prompt), table.edition
            spans.append(span)
        return spans


class KvImport(NamedTuple):
    """KV from another engine or from the disk, to be written into a sample's pages."""

    page_ids: Sequence[int]
    positions: range
    data: memoryview  # It has Capacity.token_bytes for each position, in order.


@dataclass
class StepPlan:
    """Everything that the runner does in one step. It reads `batch` and `others`, or `spans`."""

    others: list[Span]  # These are the spans of the samples that are not in `batch`.
    page_copies: list[tuple[int, int]]  # Each (source, target) page is copied before the spans run.
    kv_imports: list[KvImport] = field(default_factory=list)  # They are written after the copies.
    # Each (source, target) state slot is copied, in this order, before the spans run.
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    # An asynchronous runner calls this when the step is under way, just before it waits for it.
    meanwhile: Callable[[], None] = field(default=lambda: None, compare=False)
    # If set, the step was planned while the last one ran, and needed only that one's tokens.
    is_ahead: bool = False
    batch: DecodeBatch = field(default_factory=DecodeBatch)

    @cached_property
    def spans(self) -> list[Span]:
        """A span for each row of the batch, and then the others."""
        return self.batch.spans() + self.others


class Outcome(NamedTuple):
    """What the runner computed for one span."""

    tokens: Sequence[Token | Fault]  # There is one entry for each pick.
    # These are hidden states, or a pooling model's one vector.
    vectors: "array[float] | None" = None
    kv: bytes = b""
    experts: bytes = b""  # There is a row of equal size for each position that was asked for.


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheAbilities:
    """What the engine may do with the tokens that a runner has computed.

    The defaults are those of KV, which has an entry for each token and is never overwritten.
    """

    resumes_at_pages: bool = True  # Pages alone let a sequence go on from any page's end.
    forks: bool = True  # Several samples can go on from one prompt.
    rolls_back: bool = True  # A rejected draft can be forgotten.
    repeats_steps: bool = True  # A step that failed can be run again.


# Recurrent state sums up all earlier tokens and changes in place, so only a copy goes back in time.
RECURRENT = CacheAbilities(resumes_at_pages=False, rolls_back=False, repeats_steps=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The size of a runner's KV pool, and what else the scheduler must know about the runner."""

    page_count: int
    page_size: int
    # Up to this many tokens, a step costs little more than with one, so a wrong draft is cheap.
    cheap_step_tokens: int = 1
    prefill_tokens: int = (
        512  # A step computes this many prompt tokens, unless a flag says otherwise.
    )
    # If set, the runner cannot go on from a part of a prompt, so prompts are not cut or cached.
    whole_prompts: bool = False
    # If set, a device computes the step while the engine's thread is free. See StepPlan.meanwhile.
    is_asynchronous: bool = False
    weight_bytes: int = 0
    graph_bytes: int = 0
    spare_bytes: int = 0  # The pool leaves this much for a step's activations.
    token_bytes: int = 0  # One token's KV takes this many bytes.
    simulated_token_bytes: int | None = None  # It would take this many in the model simulated.
    abilities: CacheAbilities = CacheAbilities()
    # A recurrent model has this many slots for samples' states and their snapshots together.
    state_slots: int = 0
    state_bytes: int = 0  # One slot takes this many bytes.

    @property
    def tokens(self) -> int:
        return self.page_count * self.page_size

    @property
    def kv_bytes(self) -> int:
        """The size of the KV pool, as callers are told it."""
        simulated = self.simulated_token_bytes
        return self.tokens * (self.token_bytes if simulated is None else simulated)

    @property
    def pool_bytes(self) -> int:
        return self.kv_bytes + self.state_slots * self.state_bytes


class Runner(Protocol):
    """Computes steps, and owns the memory behind the page ids. The engine's thread calls it."""

    @property
    def capacity(self) -> Capacity: ...

    def run(self, plan: StepPlan) -> list[Outcome]:
        """Return an outcome for each of `plan.spans`. A device short of memory is a MemoryError."""

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        """Return the KV of whole pages, in the layout that a `KvImport` has."""
