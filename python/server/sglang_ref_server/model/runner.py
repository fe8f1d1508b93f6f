"""Runs the engine's step plans on a causal torch model."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import ServerConfig, StartupError
from ..engine.events import Fault, Token
from ..engine.request import Sampling
from ..engine.runner import RECURRENT, CacheAbilities, Capacity, Outcome, Pick, Span, StepPlan
from . import device as devices
from .ops import Ops
from .sampler import sample
from .transfer import select_rows, send, to_floats, upload

# Logits are made this many at a time, so scoring a long prompt needs little memory.
_LOGITS_PER_PASS = {"cpu": 1 << 22, "cuda": 1 << 26}
# At about this many tokens, a step stops waiting on memory and starts waiting on arithmetic.
_CHEAP_STEP_TOKENS = {"cpu": 12, "cuda": 128}
_GREEDY = Sampling(temperature=0)
_MAX_POOL_TOKENS = 2**31 - 1  # Slots are int32.
_SLOTS_PER_REQUEST = 4  # The engine has no use for more state slots, snapshots included.


class Model(Protocol):
    """A causal model with its KV pool. A slot is page_id * page_size + the offset in the page."""

    vocab_size: int

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None: ...

    def read_kv(self, slots: Tensor) -> Tensor:
        """Return a row for each slot, in a layout that depends on neither ops nor page size."""

    def write_kv(self, slots: Tensor, rows: Tensor) -> None: ...

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Store the spans' KV, and return their final hidden states, [tokens, hidden].

        Only the rows that `rows_to_read` lists need be right.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...


@runtime_checkable
class RecurrentModel(Protocol):
    """What a `Model` with recurrent state has besides."""

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None: ...


class TorchRunner:
    """The `Runner` of a causal model: one forward pass, then sampling, on the engine's thread.

    With `pools`, the vectors that it reports are embeddings, normalised to length 1.
    """

    def __init__(self, model: Model, ops: Ops, capacity: Capacity, *, pools: bool) -> None:
        self._model, self._ops, self._pools = model, ops, pools
        self.capacity = capacity
        self._picks_per_pass = max(_LOGITS_PER_PASS[ops.device.type] // model.vocab_size, 1)

    @torch.inference_mode()
    @devices.shortage_as_memory_error()
    def run(self, plan: StepPlan) -> list[Outcome]:
        spans, order = plan.spans, None
        if any(span.conditioning.adapter for span in spans):  # Each adapter's rows go together.
            order = sorted(range(len(spans)), key=lambda index: _adapter(plan.spans[index]))
            spans = [spans[index] for index in order]
        with devices.selected(self._ops.device):
            self._model.copy_pages(plan.page_copies)
            if plan.state_copies:
                assert isinstance(self._model, RecurrentModel)
                self._model.copy_states(plan.state_copies)
            for each in plan.kv_imports:
                rows = torch.frombuffer(bytearray(each.data), dtype=self._ops.dtype)
                rows = send(rows.view(len(each.positions), -1), self._ops.device)
                self._model.write_kv(self._slots(each.page_ids, each.positions), rows)
            hidden = self._model.forward(spans)
            tokens = sample(self._ops, self._logit_passes(hidden, spans), plan.meanwhile)
            outcomes = self._outcomes(spans, hidden, tokens)
        if order is None:
            return outcomes
        by_index = dict(zip(order, outcomes, strict=True))
        return [by_index[index] for index in range(len(spans))]

    @torch.inference_mode()
    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        with devices.selected(self._ops.device):
            return self._read(page_ids, len(page_ids) * self.capacity.page_size)

    def _outcomes(
        self, spans: Sequence[Span], hidden: Tensor, tokens: Sequence[Token | Fault]
    ) -> list[Outcome]:
        outcomes, row_end, pick_end = [], 0, 0
        for span in spans:
            row_end += len(span.token_ids)
            first, pick_end = pick_end, pick_end + (len(span.picks) or 1)
            own, vectors = tokens[first:pick_end], None
            if span.vectors_from is not None:
                rows = hidden[row_end - (span.end - span.vectors_from) : row_end].float()
                vectors = to_floats(F.normalize(rows) if self._pools else rows)
            is_wanted = span.picks or isinstance(own[0], Fault)
            kv = (
                self._read(span.page_ids, span.end - 1) if span.exports_kv and span.end > 1 else b""
            )
            outcomes.append(Outcome(own if is_wanted else (), vectors, kv))
        return outcomes

    def _read(self, page_ids: Sequence[int], tokens: int) -> bytes:
        rows = self._model.read_kv(self._slots(page_ids, range(tokens)))
        return rows.cpu().view(torch.uint8).numpy().tobytes()

    def _slots(self, page_ids: Sequence[int], positions: range) -> Tensor:
        size = self.capacity.page_size
        slots = [page_ids[position // size] * size + position % size for position in positions]
        return upload(slots, torch.int64, self._ops.device)

    def _logit_passes(
        self, hidden: Tensor, spans: Sequence[Span]
    ) -> Iterator[tuple[Tensor, Sequence[Pick]]]:
        rows: list[int] = []
        picks: list[Pick] = []
        first_row = 0
        for span in spans:
            for pick in span.picks or [_check(span)]:
                rows.append(first_row + pick.position - span.start)
                picks.append(pick)
            first_row += len(span.token_ids)
        every_row = list(range(first_row))  # A decode step reads every row, and needs no copy.
        for start in range(0, len(picks), self._picks_per_pass):
            part = slice(start, start + self._picks_per_pass)
            chosen = hidden if rows[part] == every_row else select_rows(hidden, rows[part])
            yield self._model.logits(chosen), picks[part]


def _check(span: Span) -> Pick:
    """A span without picks gets this one. Otherwise a NaN could pass into the prefix cache."""
    return Pick(position=span.end - 1, sampling=_GREEDY, logprobs=None)


def _adapter(span: Span) -> str:
    return span.conditioning.adapter.digest if span.conditioning.adapter else ""


def pool_sizer(config: ServerConfig) -> Callable[..., Capacity]:
    """Return a `size_pool` that measures for the first worker, and gives the others the same."""
    return cache(partial(size_pool, config))


def size_pool(
    config: ServerConfig,
    device: torch.device,
    context_length: int,
    token_bytes: int,
    weight_bytes: int,
    state_bytes: int = 0,
    free: int | None = None,
) -> Capacity:
    """Divide a worker's free memory between state slots and pages. Either may cost nothing."""
    free = devices.free_bytes(device) if free is None else free
    free = devices.worker_share(device, free, config.workers, weight_bytes)
    budget = devices.pool_budget_bytes(device, free)
    state_budget = budget // 2 if token_bytes else budget
    state_slots = _state_slots(config, state_bytes, state_budget, free) if state_bytes else 0
    budget -= min(state_slots * state_bytes, state_budget)
    free -= state_slots * state_bytes
    tokens, page_size = config.max_total_tokens, config.page_size
    if tokens is None:
        most_usable = config.max_running_requests * (context_length + page_size)
        affordable = min(budget, free) // token_bytes if token_bytes else most_usable
        tokens = min(most_usable, affordable, _MAX_POOL_TOKENS - page_size)
    elif tokens * token_bytes > free:
        raise StartupError(
            f"--max-total-tokens is {tokens}, but free memory holds {free // token_bytes}"
        )
    if tokens < page_size:
        raise StartupError(
            f"the KV pool of {tokens} tokens is less than one page of {page_size}; "
            "see --max-total-tokens and --page-size"
        )
    page_count = tokens // page_size
    return Capacity(
        page_count=page_count,
        page_size=page_size,
        cheap_step_tokens=_CHEAP_STEP_TOKENS[device.type],
        is_asynchronous=device.type == "cuda",
        weight_bytes=weight_bytes,
        spare_bytes=free - page_count * page_size * token_bytes,
        token_bytes=token_bytes,
        abilities=RECURRENT if state_bytes else CacheAbilities(),
        state_slots=state_slots,
        state_bytes=state_bytes,
    )


def _state_slots(config: ServerConfig, state_bytes: int, budget: int, free: int) -> int:
    wanted = config.max_mamba_cache_size
    if wanted is None:
        if state_bytes > budget:
            raise StartupError(
                f"the pool has no room for one sample's recurrent state of {state_bytes} bytes; "
                "see --max-mamba-cache-size"
            )
        return min(_SLOTS_PER_REQUEST * config.max_running_requests, budget // state_bytes)
    if wanted * state_bytes > free:
        raise StartupError(
            f"--max-mamba-cache-size is {wanted}, but free memory holds {free // state_bytes}"
        )
    return wanted
