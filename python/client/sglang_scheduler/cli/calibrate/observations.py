"""Reads from a trace which steps took how long."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sglang_scheduler._timing_profile import Work, prompt_pairs
from sglang_scheduler.cli.calibrate.probes import Trace

_DEVIATION_PER_MAD = 1.4826  # This holds for a normal distribution.


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """The time that these steps took together."""

    steps: Sequence[Work]
    ms: float
    prompt_tokens: int  # Each of the requests had this many.
    jitter: float | None = None  # It is known where the time is the mean of many like steps.


def observe(trace: Trace) -> Iterator[Observation]:
    if trace.probe.requests == 1:
        yield _first_token(trace)
    times = [seconds for seconds, _ in trace.arrivals]
    # Between two ends of requests, each step has the same sequences.
    cuts = sorted({0, len(times), *(bisect.bisect(times, end_s) for end_s in trace.ends_s)})
    for start, end in itertools.pairwise(cuts):
        # An end may be heard of a step early or late, so the outermost messages do not count.
        if len(arrivals := trace.arrivals[start + 1 : end - 1]) >= 4:
            yield from _decoding(trace, arrivals)


def _first_token(trace: Trace) -> Observation:
    length, chunk = trace.probe.prompt_tokens, trace.probe.chunk
    cuts = [*range(0, length, chunk if chunk > 0 else length), length]
    steps = [
        Work(0, 1, end - start, end, prompt_pairs(start, end))
        for start, end in itertools.pairwise(cuts)
    ]
    return Observation(steps=steps, ms=1000 * trace.arrivals[0][0], prompt_tokens=length)


def _decoding(trace: Trace, arrivals: Sequence[tuple[float, int]]) -> Iterator[Observation]:
    (first_s, first), (last_s, last) = arrivals[0], arrivals[-1]
    gaps = [(b_s - a_s) / (b - a) for (a_s, a), (b_s, b) in itertools.pairwise(arrivals)]
    if min(gaps) <= 0:  # The clock is too coarse for these steps.
        return
    # Another request's length follows from how many steps it still had to run.
    middle, prompt_tokens = (first + last) / 2, trace.probe.prompt_tokens
    outputs = [middle] + [
        max(length - (_tokens_by(trace, end_s) - middle), 0)
        for length, end_s in zip(trace.probe.new_tokens(), trace.ends_s, strict=False)
        if end_s > last_s
    ]
    work = Work(len(outputs), attended_tokens=sum(prompt_tokens + each for each in outputs))
    logs = list(map(math.log, gaps))
    typical = statistics.median(logs)
    yield Observation(
        steps=[work],
        ms=1000 * (last_s - first_s) / (last - first),
        prompt_tokens=prompt_tokens,
        jitter=_DEVIATION_PER_MAD * statistics.median(abs(each - typical) for each in logs),
    )


def _tokens_by(trace: Trace, seconds: float) -> int:
    return trace.arrivals[bisect.bisect(trace.arrivals, seconds, key=lambda each: each[0]) - 1][1]
