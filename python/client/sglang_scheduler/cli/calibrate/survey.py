"""Chooses the probes: as large as the worker and the time allow, and then the same ones again."""

import bisect
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sglang_scheduler import SchedulerError
from sglang_scheduler.cli.calibrate.probes import Probe, Trace
from sglang_scheduler.cli.calibrate.worker import Worker

# This takes a probe, and how many of its requests may stream.
Send = Callable[[Probe, int], Awaitable[Trace]]

_SHORT_PROMPT = 16
_LEAST_STEPS, _MOST_STEPS = 8, 48
_LONG_REQUESTS = 8
_MOST_REQUESTS = 256
_MOST_PROMPT_TOKENS = 32_768
_MOST_ROUNDS = 8
_MESSAGES_PER_S = 2000  # This client reads several times as many.
# One probe may take the first share of the time, and one size of batch in it the second.
_PROBE_SHARE, _BATCH_SHARE = 1 / 24, 1 / 400


class _Ladder(NamedTuple):
    """Probes that grow in one of their fields."""

    first: Probe
    field: str
    least: int  # A smaller one says too little, so this size is reached whatever time it takes.
    most: int
    repeats_all: bool = False  # If this is unset, only the largest probe is sent again.

    def at(self, size: int) -> Probe:
        return replace(self.first, **{self.field: size})


class Survey:
    """One calibration's probes. Its clock is the sum of their times."""

    def __init__(self, send: Send, worker: Worker, seconds: float) -> None:
        self._send, self._worker, self._seconds = send, worker, seconds
        self._traces: list[Trace] = []
        self._took_s: dict[Probe, float] = {}
        self._streams = 2
        self.spent_s = 0.0

    async def run(self) -> list[Trace]:
        repeated: list[Probe] = []
        for ladder in self._ladders(await self._warm_up()):
            probes = await self._climb(ladder)
            repeated += probes if ladder.repeats_all else probes[-1:]
        # A slow spell of the machine should not fall on one kind of probe each time.
        chance = random.Random(0)
        for _ in range(_MOST_ROUNDS - 1):
            for probe in chance.sample(repeated, len(repeated)):
                if self.spent_s + self._took_s[probe] <= self._seconds:
                    await self._measure(probe)
        return self._traces

    async def _warm_up(self) -> Probe:
        """Return the smallest probe, with as many steps as suit the worker's speed."""
        chunk = self._worker.profile.chunked_prefill_size or -1
        probe = Probe(requests=1, prompt_tokens=_SHORT_PROMPT, steps=_LEAST_STEPS, chunk=chunk)
        if not self._fits(replace(probe, prompt_tokens=2 * _SHORT_PROMPT)):
            raise SchedulerError("the worker's context or its KV pool is too small to calibrate")
        await self._measure(probe)  # The first call also connects.
        await self._measure(probe)
        self._traces.clear()
        step_s = self._took_s[probe] / probe.new_tokens()[0]
        self._streams = max(int(_MESSAGES_PER_S * step_s), 2)
        # The largest probe has nine sizes of batch, which have to share the context.
        steps = min(self._seconds * _BATCH_SHARE / step_s, self._worker.max_length / 16)
        return replace(probe, steps=max(min(int(steps), _MOST_STEPS), _LEAST_STEPS))

    def _ladders(self, smallest: Probe) -> Iterator[_Ladder]:
        yield _Ladder(smallest, "prompt_tokens", 256, _MOST_PROMPT_TOKENS, repeats_all=True)
        running = min(self._worker.profile.max_running_requests or _MOST_REQUESTS, _MOST_REQUESTS)
        if running > 1:
            yield _Ladder(replace(smallest, requests=min(running, 4)), "requests", 8, running)
            long = replace(smallest, requests=min(running, _LONG_REQUESTS), prompt_tokens=64)
            yield _Ladder(long, "prompt_tokens", 64, _MOST_PROMPT_TOKENS)

    async def _climb(self, ladder: _Ladder) -> list[Probe]:
        probes: list[Probe] = []
        size = self._largest_fitting(ladder, getattr(ladder.first, ladder.field))
        while size:
            probes.append(ladder.at(size))
            await self._measure(probes[-1])
            affordable = int(size * self._seconds * _PROBE_SHARE / self._took_s[probes[-1]])
            wanted = min(max(affordable, ladder.least), 4 * size, ladder.most)
            larger = self._largest_fitting(ladder, wanted)
            size = larger if larger >= 1.5 * size else 0
        return probes

    def _largest_fitting(self, ladder: _Ladder, most: int) -> int:
        """Return 0 if no size fits."""
        sizes = range(1, most + 1)
        return bisect.bisect(sizes, False, key=lambda size: not self._fits(ladder.at(size)))

    def _fits(self, probe: Probe) -> bool:
        lengths = [probe.prompt_tokens + count for count in probe.new_tokens()]
        pool = self._worker.profile.max_total_tokens
        # A pool that is nearly full would make the worker hold requests back.
        return max(lengths) <= self._worker.max_length and (not pool or sum(lengths) <= pool * 0.7)

    async def _measure(self, probe: Probe) -> None:
        trace = await self._send(probe, self._streams)
        self._traces.append(trace)
        self._took_s[probe] = max([trace.arrivals[-1][0], *trace.ends_s])
        self.spent_s += self._took_s[probe]
