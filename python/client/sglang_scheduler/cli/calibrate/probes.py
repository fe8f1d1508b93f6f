"""Sends one group of requests, whose times can be traced back to steps of a known size.

The requests start together and end in turns, half of them at a time, so one prefill serves for
several sizes of batch. The last to start runs longest, and its stream marks the steps.
"""

import asyncio
import math
import time
from dataclasses import dataclass

from sglang_scheduler import (
    AsyncSchedulerClient,
    Delta,
    GenerateOptions,
    GenerateResult,
    SchedulerError,
)
from sglang_scheduler.cli._concurrency import for_each
from sglang_scheduler.cli._random_prompt import random_prompt
from sglang_scheduler.cli._terminal import ABORTED, was_aborted


@dataclass(frozen=True, slots=True, kw_only=True)
class Probe:
    """Requests with prompts of one length."""

    requests: int
    prompt_tokens: int
    steps: int  # Each size of batch lasts for about this many.
    chunk: int  # A step computes this many prompt tokens, or all if this is -1.

    def new_tokens(self) -> list[int]:
        """Return each request's output length, in the order of sending."""
        if self.requests == 1:
            return [self.steps + 2]
        # Requests whose prompts are computed in different steps also end in different steps.
        spread = (
            math.ceil(self.requests * self.prompt_tokens / self.chunk) if self.chunk > 0 else 1
        ) + 1
        sizes = [self.requests >> halvings for halvings in range(self.requests.bit_length())]
        return [
            spread + (self.steps + spread) * sum(size >= left for size in sizes)
            for left in range(self.requests, 0, -1)
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """What was seen of a probe. Times are in seconds from its start."""

    probe: Probe
    # The last request has an entry for each message: its time, and the count of tokens so far.
    arrivals: list[tuple[float, int]]
    ends_s: list[float]  # Each of the other requests has an entry, in the order of sending.


async def send(client: AsyncSchedulerClient, probe: Probe, streams: int, timeout_s: float) -> Trace:
    """Only the last `streams` requests stream, since a client that lags would time itself."""
    lengths, last = probe.new_tokens(), probe.requests - 1
    prompts = [random_prompt(probe.prompt_tokens) for _ in lengths]
    under_way = {index: asyncio.Event() for index in range(max(last + 1 - streams, 0), last + 1)}
    arrivals: list[tuple[float, int]] = []
    ends_s = [0.0] * probe.requests

    async def follow(index: int, options: GenerateOptions) -> GenerateResult:
        count = 0
        async with client.stream(prompts[index], **options) as call:
            async for event in call:
                if isinstance(event, Delta) and event.token_ids:
                    count += len(event.token_ids)
                    under_way[index].set()
                    if index == last:
                        arrivals.append((time.perf_counter() - start, count))
            return await call.result()

    async def ask(index: int) -> None:
        if index == last:  # So no prompt is left to compute once its first token has come.
            for other in under_way.keys() - {last}:
                await under_way[other].wait()
        options: GenerateOptions = {"max_new_tokens": lengths[index], "timeout_s": timeout_s}
        options |= {"temperature": 0, "ignore_eos": True}
        if index in under_way:
            result = await follow(index, options)
        else:
            result = await client.generate(prompts[index], **options)
        ends_s[index] = time.perf_counter() - start
        if was_aborted(result.completions):
            raise SchedulerError(ABORTED)
        if (count := len(result.completions[0].token_ids)) != lengths[index]:
            raise SchedulerError(f"the worker gave {count} tokens instead of {lengths[index]}")

    start = time.perf_counter()
    await for_each(iter(range(probe.requests)), ask, probe.requests)
    return Trace(probe=probe, arrivals=arrivals, ends_s=ends_s[:last])
