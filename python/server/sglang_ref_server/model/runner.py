"""Runs the engine's step plans on a torch model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..config import ServerConfig, StartupError
from ..engine.runner import Capacity, Pick, Span, StepPlan, StepResult
from . import device as devices
from . import graphs, probe
from .architecture import Architecture
from .forward import EagerForward, Forward
from .ops import KvShape
from .replay import Recorder, ReplayedSteps
from .sampler import sample
from .transfer import select_rows
from .transformer import Transformer
from .weights import Weights

# Logits are made this many at a time, so scoring a long prompt needs little memory.
_LOGITS_PER_PASS = {"cpu": 1 << 22, "cuda": 1 << 26}
# Roughly where a step stops waiting on memory and starts waiting on arithmetic.
_CHEAP_STEP_TOKENS = {"cpu": 12, "cuda": 128}
_MAX_POOL_TOKENS = 2**31 - 1  # Slots are int32.


class TorchRunner:
    def __init__(
        self, folder: Path, architecture: Architecture, config: ServerConfig, context_length: int
    ) -> None:
        device = devices.choose_device(config.device)
        weight_type = devices.choose_weight_type(config.dtype, device)
        weights = Weights(folder, architecture, weight_type)
        self._ops = devices.choose_ops(config, device, weight_type)
        self._weight_type = weight_type or weights.stored_type
        self._picks_per_pass = max(_LOGITS_PER_PASS[device.type] // architecture.vocab_size, 1)
        is_fast = isinstance(self._ops, probe.OptionalKernels)
        try:
            self._model = Transformer(architecture, weights, self._ops)
            self.capacity = self._size_pool(architecture, config, context_length)
            self._cache = self._ops.kv_cache(
                KvShape(
                    layers=architecture.layers,
                    heads=architecture.heads,
                    kv_heads=architecture.kv_heads,
                    head_dim=architecture.head_dim,
                    page_count=self.capacity.page_count + is_fast,  # The graphs' spare page.
                    page_size=self.capacity.page_size,
                )
            )
        except torch.OutOfMemoryError:
            raise StartupError(f"the model and its KV pool do not fit on {device}") from None
        positions = min(context_length, self.capacity.tokens)
        rope_table = architecture.rope.table(positions).to(device)
        eager = EagerForward(self._model, self._cache, rope_table, self.capacity.page_size)
        self._forward: Forward = eager
        if isinstance(self._ops, Recorder):
            self._forward = ReplayedSteps(eager, self._ops)
        elif isinstance(self._ops, probe.OptionalKernels):

            def with_graphs() -> Forward:
                capture, spare_page = graphs.CudaCapture(device), self.capacity.page_count
                return graphs.DecodeGraphs(eager, capture, spare_page, config.max_running_requests)

            steps = probe.probe_steps(self.capacity, positions, architecture.vocab_size)
            with torch.inference_mode(), devices.selected(device):
                self._forward = probe.checked(self._ops, with_graphs, eager, steps)

    def describe(self) -> dict[str, str]:
        return {
            "device": str(self._ops.device),
            "dtype": str(self._weight_type).removeprefix("torch."),
            "ops": self._ops.name,
        }

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepResult:
        with devices.selected(self._ops.device):
            self._cache.copy_pages(plan.page_copies)
            hidden = self._forward(plan.spans)
            tokens = iter(sample(self._ops, self._logit_passes(hidden, plan.spans)))
        return [[next(tokens) for _ in span.picks] for span in plan.spans]

    def _logit_passes(
        self, hidden: Tensor, spans: Sequence[Span]
    ) -> Iterator[tuple[Tensor, Sequence[Pick]]]:
        rows: list[int] = []
        picks: list[Pick] = []
        first_row = 0
        for span in spans:
            rows += [first_row + pick.position - span.start for pick in span.picks]
            picks += span.picks
            first_row += len(span.token_ids)
        every_row = list(range(first_row))  # What a decode step reads.
        for start in range(0, len(picks), self._picks_per_pass):
            part = slice(start, start + self._picks_per_pass)
            chosen = hidden if rows[part] == every_row else select_rows(hidden, rows[part])
            yield self._model.logits(chosen), picks[part]

    def _size_pool(
        self, architecture: Architecture, config: ServerConfig, context_length: int
    ) -> Capacity:
        ops, page_size = self._ops, config.page_size
        values = 2 * architecture.layers * architecture.kv_heads * architecture.head_dim
        token_bytes = values * ops.dtype.itemsize
        tokens = config.max_total_tokens
        if tokens is None:
            most_usable = config.max_running_requests * (context_length + page_size)
            affordable = devices.pool_budget_bytes(ops.device) // token_bytes
            tokens = min(most_usable, affordable, _MAX_POOL_TOKENS - page_size)
        elif tokens * token_bytes > (free := devices.free_bytes(ops.device)):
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
            cheap_step_tokens=_CHEAP_STEP_TOKENS[ops.device.type],
            weight_bytes=ops.weight_bytes,
            kv_bytes=page_count * page_size * token_bytes,
        )
