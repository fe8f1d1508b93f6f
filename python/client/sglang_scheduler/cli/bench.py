"""`bench`: latency and throughput of any worker, with prompts of random tokens."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

from sglang_scheduler import AsyncSchedulerClient, Delta, SchedulerError, Usage
from sglang_scheduler.cli._concurrency import for_each
from sglang_scheduler.cli._server_options import ServerOptions, is_unreachable, reach, with_server
from sglang_scheduler.cli._terminal import ABORTED, one_line, print_json, was_aborted

# These are ordinary tokens in nearly every vocabulary, whose true size SGLang does not report.
_TOKEN_IDS = range(128, 256)
_PERCENTILES = (50, 90, 99)
_TITLES = {
    "time_to_first_token_ms": "time to first token, ms",
    "inter_token_ms": "inter-token time, ms",
    "request_ms": "whole request, ms",
    "request_tokens_per_s": "one request's tokens/s",
}


@dataclass(frozen=True, slots=True)
class Timing:
    """What was measured of one request."""

    arrivals: list[tuple[float, int]]
    """Each message has an entry: the seconds since the call began, and its count of tokens."""
    usage: Usage


@click.command()
@click.option("--requests", type=click.IntRange(1), default=32, help="Requests to time.")
@click.option("--concurrency", type=click.IntRange(1), default=8, help="Requests in flight.")
@click.option("--prompt-tokens", type=click.IntRange(1), default=128, help="In each prompt.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=64, help="In each answer.")
@click.option("--warmup", type=click.IntRange(0), default=1, help="Untimed requests to send first.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@with_server
def bench(server: ServerOptions, as_json: bool, **load: int) -> None:
    """Measure time to first token, inter-token time and throughput."""
    timings, errors, elapsed_s = asyncio.run(_measure(server, **load))
    if timings:
        figures = summarize(timings, elapsed_s) | {"failed": len(errors)}
        (print_json if as_json else _print_table)(figures)
    if errors:
        raise click.ClickException(
            f"{len(errors)} of {load['requests']} requests failed, the first with: "
            f"{one_line(errors[0])}"
        )


async def _measure(
    server: ServerOptions,
    *,
    requests: int,
    concurrency: int,
    prompt_tokens: int,
    max_new_tokens: int,
    warmup: int,
) -> tuple[list[Timing], list[str], float]:
    timings: list[Timing] = []
    errors: list[str] = []

    async def send(_: int) -> None:
        # The prompts are unseeded, so that a second run finds nothing in the prefix cache.
        prompt = random.choices(_TOKEN_IDS, k=prompt_tokens)
        try:
            timings.append(await _time(client, prompt, max_new_tokens))
        except SchedulerError as error:
            if is_unreachable(error) and not timings:
                raise
            errors.append(str(error))

    async with server.connect_async() as client:
        await reach(client)  # This connects before the clock starts.
        await for_each(iter(range(warmup)), send, min(concurrency, warmup))
        timings.clear()
        errors.clear()
        start = time.perf_counter()
        await for_each(iter(range(requests)), send, min(concurrency, requests))
        return timings, errors, time.perf_counter() - start


async def _time(client: AsyncSchedulerClient, prompt: list[int], count: int) -> Timing:
    start = time.perf_counter()
    async with client.stream(prompt, max_new_tokens=count, ignore_eos=True, temperature=0) as call:
        arrivals = [
            (time.perf_counter() - start, len(event.token_ids))
            async for event in call
            if isinstance(event, Delta) and event.token_ids
        ]
        result = await call.result()
    if was_aborted(result.completions) or not arrivals:
        raise SchedulerError(ABORTED)
    return Timing(arrivals, result.usage)


def summarize(timings: Sequence[Timing], elapsed_s: float) -> dict[str, Any]:
    # The tokens of one message share the wait for it equally.
    gaps_ms = [
        1000 * (after - before) / count
        for timing in timings
        for (before, _), (after, count) in itertools.pairwise(timing.arrivals)
        for _ in range(count)
    ]
    output_tokens = sum(each.usage.completion_tokens for each in timings)
    return {
        "requests": len(timings),
        "elapsed_s": elapsed_s,
        "prompt_tokens": sum(each.usage.prompt_tokens for each in timings),
        "cached_tokens": sum(each.usage.cached_tokens for each in timings),
        "output_tokens": output_tokens,
        "requests_per_s": len(timings) / elapsed_s,
        "output_tokens_per_s": output_tokens / elapsed_s,
        "time_to_first_token_ms": _spread([1000 * each.arrivals[0][0] for each in timings]),
        "inter_token_ms": _spread(gaps_ms),
        "request_ms": _spread([1000 * each.arrivals[-1][0] for each in timings]),
        "request_tokens_per_s": _spread(
            [each.usage.completion_tokens / each.arrivals[-1][0] for each in timings]
        ),
    }


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    cuts = statistics.quantiles(values, n=100, method="inclusive") if values[1:] else values * 99
    return {"mean": statistics.fmean(values)} | {f"p{p}": cuts[p - 1] for p in _PERCENTILES}


def _print_table(figures: dict[str, Any]) -> None:
    click.echo(
        "{requests} requests in {elapsed_s:.2f} s: {requests_per_s:.2f} requests/s, "
        "{output_tokens_per_s:.1f} output tokens/s\n{prompt_tokens} prompt tokens "
        "({cached_tokens} cached), {output_tokens} output tokens\n".format(**figures)
    )
    columns = ["mean", *(f"p{p}" for p in _PERCENTILES)]
    click.echo(" " * 24 + "".join(f"{name:>10}" for name in columns))
    for name, title in _TITLES.items():
        if spread := figures[name]:
            click.echo(f"{title:24}" + "".join(f"{spread[each]:10.2f}" for each in columns))
