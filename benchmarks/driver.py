"""Sends streaming requests with our asyncio client, and notes when tokens arrive."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from benchmarks.workloads import Timing, Workload
from sglang_scheduler import AsyncSchedulerClient, Delta, GenerateOptions
from sglang_scheduler.proto.sglang import common_pb2, sglang_scheduler_pb2_grpc
from sglang_scheduler.proto.sglang.sglang_scheduler_pb2 import GenerateRequest

GREEDY: GenerateOptions = {"temperature": 0, "ignore_eos": True}
_ARRIVALS_PER_S = 8.0  # Two cores cannot keep up, so the total time measures the server.


@dataclass(frozen=True, slots=True)
class Call:
    """A request to send, `start_s` after the run begins."""

    prompt: Sequence[int]
    options: GenerateOptions
    start_s: float = 0.0


@dataclass(slots=True)
class Trace:
    """When one call began and its tokens came. Times count from the start of the run."""

    start_s: float
    arrivals_s: list[float] = field(default_factory=list)  # Each token has an entry.
    token_ids: list[int] = field(default_factory=list)


def workload_e(vocab_size: int, options: GenerateOptions = GREEDY) -> list[Call]:
    """Return 64 requests of mixed lengths, which arrive at random."""
    chance, start_s, calls = random.Random(0), 0.0, []
    for _ in range(64):
        prompt = chance.choices(range(vocab_size), k=chance.choice([16, 32, 64, 128, 256]))
        length = chance.choice([8, 16, 32, 64, 128])
        calls.append(Call(prompt, {**GREEDY, **options, "max_new_tokens": length}, start_s))
        start_s += chance.expovariate(_ARRIVALS_PER_S)
    return calls


def run(address: str, calls: Sequence[Call], *, via: str | None = None) -> list[Trace]:
    """`via` is another target on the same server, such as its HTTP port."""
    _flush(address)
    return asyncio.run(_run(via or address, calls))


def time_raw(address: str, prompts: Sequence[Sequence[int]], fields: Mapping[str, Any]) -> float:
    """Send GenerateRequests with these fields all at once, and return the seconds they take."""
    _flush(address)
    with grpc.insecure_channel(address) as channel:
        stub, started = sglang_scheduler_pb2_grpc.SglangSchedulerStub(channel), time.perf_counter()
        calls = [
            stub.Generate(
                GenerateRequest(request_id=str(i), tokenized={"input_ids": ids}, **fields)
            )
            for i, ids in enumerate(prompts)
        ]
        if any(list(call)[-1].complete.finish_reason != "length" for call in calls):
            raise SystemExit("a request ended early")
        return time.perf_counter() - started


def _flush(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        stub = sglang_scheduler_pb2_grpc.SglangSchedulerStub(channel)
        if not stub.FlushCache(common_pb2.FlushCacheRequest(timeout_s=10)).success:
            raise SystemExit("the server is busy")


def time_workload(
    address: str, workload: Workload, vocab_size: int, sampling: GenerateOptions | None = None
) -> Timing:
    options: GenerateOptions = {**GREEDY, "max_new_tokens": workload.new_tokens}
    options.update(sampling or {})
    traces = run(address, [Call(prompt, options) for prompt in workload.prompts(vocab_size)])
    if any(len(trace.token_ids) != workload.new_tokens for trace in traces):
        raise SystemExit("a request ended early")
    return Timing(traces[0].arrivals_s[0], seconds(traces))


def seconds(traces: Sequence[Trace]) -> float:
    return max(trace.arrivals_s[-1] for trace in traces)


async def _run(address: str, calls: Sequence[Call]) -> list[Trace]:
    async def follow(call: Call) -> Trace:
        await asyncio.sleep(call.start_s)
        trace = Trace(call.start_s)
        async with client.stream(call.prompt, **call.options) as events:
            async for event in events:
                if isinstance(event, Delta):
                    trace.arrivals_s += [time.perf_counter() - started] * len(event.token_ids)
                    trace.token_ids += event.token_ids
        return trace

    async with AsyncSchedulerClient(address) as client:
        await client.health()  # This connects before the clock starts.
        started = time.perf_counter()
        return await asyncio.gather(*map(follow, calls))
