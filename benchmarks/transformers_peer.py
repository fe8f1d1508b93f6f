"""A workload on transformers' `generate`, in this process."""

import time
from typing import Any

import torch

from benchmarks.workloads import Timing, Workload


class _Clock:
    """A streamer that notes the time when `generate` hands it the prompt or a step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_workload(model: Any, workload: Workload) -> Timing:
    prompts = torch.tensor(workload.prompts(model.config.vocab_size), device=model.device)
    clock = _Clock()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=workload.new_tokens,
        min_new_tokens=workload.new_tokens,
        do_sample=False,
        pad_token_id=0,
        streamer=clock,
    )
    started, first, *_ = clock.times
    return Timing(first - started, clock.times[-1] - started)
