"""The self-test at start-up: a few steps must agree on the fast path and on the torch ops."""

import logging
import math
import random
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ...config import StartupError
from ...engine.request import Sampling
from ...engine.runner import Capacity, Span
from ..ops import Ops
from ..transfer import send
from .forward import Forward

_log = logging.getLogger(__name__)

Steps = Sequence[Sequence[Span]]

# Each step gives the new tokens of three sequences. The steps cover prompts past one tile, a mixed
# step on cached tokens, a decode step that needs a padding row, and decode steps in two smaller
# buckets.
_STEPS = ((70, 21, 1), (3, 1, 2), (1, 1, 1), (0, 1, 1), (1, 0, 0))
# The tolerance bounds the error of the worst token's hidden state, relative to its length. It is
# wide because rounding adds up over the layers, while a wrong kernel errs by about 1.
_TOLERANCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.25}
# Rounding sends a few tokens to other experts, and those err as much. So in a mixture of experts
# only this share of each attention kernel's tokens must be within the tolerance.
_MIXTURE_SHARE = 0.75
_DRAWS = (Sampling(), Sampling(top_k=20), Sampling(top_p=0.7), Sampling(min_p=0.1))


@runtime_checkable
class OptionalKernels(Protocol):
    """Ops that can fall back to the torch ops while the model stays loaded."""

    def use_kernels(self, enabled: bool) -> None: ...


def build_steps(capacity: Capacity, max_length: int, vocab_size: int) -> Steps:
    """Build as much of the self-test as fits in the KV pool and the context."""
    chance = random.Random(0)
    steps: list[list[Span]] = [[] for _ in _STEPS]
    free = range(capacity.page_count)[::-1]  # The last pages have the largest offsets.
    for first, *later in zip(*_STEPS, strict=True):
        room = min(max_length, len(free) * capacity.page_size)
        start = 0
        for step, count in zip(steps, (max(min(first, room - sum(later)), 1), *later), strict=True):
            if 0 < count <= room - start:
                pages = list(free[: math.ceil((start + count) / capacity.page_size)])
                step.append(Span(chance.choices(range(vocab_size), k=count), start, pages, []))
                start += count
        free = free[math.ceil(start / capacity.page_size) :]
    return [step for step in steps if step]


def checked(
    ops: Ops,
    make_fast: Callable[[], Forward],
    plain: Forward,
    steps: Steps,
    vocab_size: int,
    *,
    has_experts: bool = False,
) -> Forward:
    """Return the fast path if it agrees with the torch ops, or `plain` with the kernels off."""
    assert isinstance(ops, OptionalKernels)
    fault = None
    try:
        # The fast path runs first, so that it cannot read KV that the torch ops stored.
        fast = make_fast()
        found, found_tokens = _run(fast, steps), _draw(ops, vocab_size)
    except Exception as error:
        _log.debug("the fast path raised", exc_info=True)
        fault = f"raised {_one_line(error)}"
    ops.use_kernels(False)
    try:
        expected, expected_tokens = _run(plain, steps), _draw(ops, vocab_size)
    except RuntimeError as error:  # A bad memory access spoils the device for the whole process.
        after = f" after the fast path {fault}; try --ops torch" if fault else ""
        raise StartupError(f"the torch ops raised {_one_line(error)}{after}") from None
    if fault is None and found_tokens != expected_tokens:
        fault = "draws other tokens than the torch ops in the self-test"
    if fault is None:
        distance = _distance(found, expected, steps, _MIXTURE_SHARE if has_experts else 1.0)
        if distance <= _TOLERANCE[expected.dtype]:  # NaN fails this comparison too.
            _log.debug("the fast path is within %.2g of the torch ops", distance)
            ops.use_kernels(True)
            return fast
        fault = f"differs from the torch ops by {distance:.2g} in the self-test"
    _log.warning("the fast path %s; serving with the slower torch ops", fault)
    return plain


def _run(forward: Forward, steps: Steps) -> Tensor:
    return torch.cat([forward(spans).to("cpu", copy=True) for spans in steps])


def _draw(ops: Ops, vocab_size: int) -> list[int]:
    # A few tokens have most of the mass, so no rounding moves a cut. Whole numbers make ties.
    noise = torch.randn(len(_DRAWS), vocab_size, generator=torch.Generator().manual_seed(0))
    logprobs = send((5 * noise).round().log_softmax(dim=1), ops.device)
    return ops.draw(logprobs, _DRAWS, [0.789] * len(_DRAWS)).tolist()


def _distance(found: Tensor, expected: Tensor, steps: Steps, share: float) -> float:
    """Return the error that bounds this share of the lone tokens, and of the others."""
    lengths = torch.linalg.vector_norm(expected.double(), dim=1).clamp(min=1e-30)
    errors = torch.linalg.vector_norm(found.double() - expected.double(), dim=1)
    counts = torch.tensor([len(span.token_ids) for spans in steps for span in spans])
    is_lone = (counts == 1).repeat_interleave(counts)
    groups = [(errors / lengths)[rows] for rows in (is_lone, ~is_lone) if rows.any()]
    bounds = [each.quantile(share, interpolation="lower") for each in groups]
    return float(torch.stack(bounds).max())  # One NaN makes its group's quantile NaN.


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__} ({' '.join(str(error).split()):.200})"
