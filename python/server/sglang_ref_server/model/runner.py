"""Runs the engine's step plans on a torch model."""

from pathlib import Path

import torch

from ..config import ServerConfig, StartupError
from ..engine.events import Token
from ..engine.runner import Capacity, Pick, StepPlan, StepResult
from . import device as devices
from .architecture import Architecture
from .batch import build_batch
from .ops import KvShape
from .sampler import sample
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
        try:
            self._model = Transformer(architecture, weights, self._ops)
            self.capacity = self._size_pool(architecture, config, context_length)
            self._cache = self._ops.kv_cache(
                KvShape(
                    layers=architecture.layers,
                    heads=architecture.heads,
                    kv_heads=architecture.kv_heads,
                    head_dim=architecture.head_dim,
                    page_count=self.capacity.page_count,
                    page_size=self.capacity.page_size,
                )
            )
        except torch.OutOfMemoryError:
            raise StartupError(f"the model and its KV pool do not fit on {device}") from None
        positions = min(context_length, self.capacity.tokens)
        self._rope_table = architecture.rope.table(positions).to(device)

    def describe(self) -> dict[str, str]:
        return {
            "device": str(self._ops.device),
            "dtype": str(self._weight_type).removeprefix("torch."),
            "ops": self._ops.name,
        }

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> StepResult:
        self._cache.copy_pages(plan.page_copies)
        batch = build_batch(plan.spans, self.capacity.page_size, self._ops.device)
        hidden = self._model.forward(batch, self._cache, self._rope_table)

        rows: list[int] = []
        picks: list[Pick] = []
        first_row = 0
        for span in plan.spans:
            rows += [first_row + pick.position - span.start for pick in span.picks]
            picks += span.picks
            first_row += len(span.token_ids)
        tokens: list[Token | None] = []
        for start in range(0, len(picks), self._picks_per_pass):
            part = slice(start, start + self._picks_per_pass)
            tokens += sample(self._ops, self._model.logits(hidden[rows[part]]), picks[part])
        remaining = iter(tokens)
        return [[next(remaining) for _ in span.picks] for span in plan.spans]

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
            tokens = min(most_usable, affordable, _MAX_POOL_TOKENS)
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
