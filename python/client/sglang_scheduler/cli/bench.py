"""`bench`: latency and throughput of any worker."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import click
from click.core import ParameterSource

from sglang_scheduler import AsyncSchedulerClient, Delta, SchedulerError
from sglang_scheduler._input.request import parse_chat, parse_request
from sglang_scheduler.cli._bench_replay import replay_traffic
from sglang_scheduler.cli._load import Job, Measured, Timing, measure
from sglang_scheduler.cli._numbers import finite
from sglang_scheduler.cli._prompts.file import FileOptions, open_prompts, with_file_options
from sglang_scheduler.cli._prompts.rows import Row
from sglang_scheduler.cli._random_prompt import random_prompt
from sglang_scheduler.cli._sampling import from_json
from sglang_scheduler.cli._server_options import ServerOptions, reach, with_server
from sglang_scheduler.cli._terminal import ABORTED, note, one_line, print_json, was_aborted

_PERCENTILES = (50, 90, 99)
_TITLES = {
    "time_to_first_token_ms": "time to first token, ms",
    "inter_token_ms": "inter-token time, ms",
    "request_ms": "whole request, ms",
    "request_tokens_per_s": "one request's tokens/s",
}


@dataclass(frozen=True, slots=True)
class _Request:
    """What to send: "prompt" or "messages", and the client's keywords."""

    fields: dict[str, Any]
    name: str = ""


@click.command()
@click.option("--requests", type=click.IntRange(1), default=32, help="Requests to time.")
@click.option("--concurrency", type=click.IntRange(1), default=8, help="Requests in flight.")
@click.option(
    "--request-rate",
    type=click.FloatRange(0, min_open=True),
    callback=finite,
    help="Requests a second, at random times. Any number may then be in flight, "
    "unless --concurrency is given.",
)
@click.option("--prompt-tokens", type=click.IntRange(1), default=128, help="In each prompt.")
@click.option(
    "--prompts",
    "file",
    type=click.File("rb"),
    help="Send the prompts of this file, in place of random tokens.",
)
@with_file_options
@click.option("--max-new-tokens", type=click.IntRange(1), default=64, help="In each answer.")
@click.option("--warmup", type=click.IntRange(0), default=1, help="Untimed requests to send first.")
@click.option(
    "--replay",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Send the requests of this recording at their own times, in place of all of the above.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@with_server
def bench(
    server: ServerOptions,
    requests: int,
    concurrency: int,
    request_rate: float | None,
    prompt_tokens: int,
    file: IO[bytes] | None,
    reading: FileOptions,
    max_new_tokens: int,
    warmup: int,
    replay: Path | None,
    as_json: bool,
) -> None:
    """Measure time to first token, inter-token time and throughput."""
    if replay:
        _refuse_options_before("replay")
        _report(asyncio.run(replay_traffic(server, replay)), as_json)
        return
    shared = {"max_new_tokens": max_new_tokens, "ignore_eos": True, "temperature": 0}
    timed = untimed = _random_requests(prompt_tokens, shared)
    if file:
        if _is_given("prompt_tokens"):
            raise click.UsageError("--prompt-tokens cannot be combined with --prompts")
        given = _file_requests(file, reading, requests, shared)
        requests = requests if _is_given("requests") else len(given)
        if requests > len(given):
            note(f"The {len(given)} prompts are repeated, so the prefix cache may answer them.")
        timed, untimed = itertools.cycle(given), _warmups(given, untimed, shared)

    async def run() -> Measured:
        async with server.connect_async() as client:
            await reach(client)  # This connects before the clock starts.
            await measure(_jobs(client, untimed, warmup), warmup, concurrency, is_shown=False)
            most = None if request_rate and not _is_given("concurrency") else concurrency
            return await measure(_jobs(client, timed, requests, request_rate), requests, most)

    _report(asyncio.run(run()), as_json)


def _is_given(option: str) -> bool:
    return click.get_current_context().get_parameter_source(option) != ParameterSource.DEFAULT


def _refuse_options_before(name: str) -> None:
    for option in itertools.takewhile(lambda each: each.name != name, bench.params):
        if _is_given(option.name or ""):
            raise click.UsageError(f"{option.opts[0]} cannot be combined with --{name}")


def _random_requests(length: int, shared: dict[str, Any]) -> Iterator[_Request]:
    while True:
        yield _Request(shared | {"prompt": random_prompt(length)})


def _file_requests(
    file: IO[bytes], reading: FileOptions, most: int, shared: dict[str, Any]
) -> list[_Request]:
    with open_prompts(file, reading) as prompts:
        requests = [_of_row(row, shared) for row in prompts.sound_rows(most)]
        prompts.note_unsent("Not sent")
    return requests


def _of_row(row: Row, shared: dict[str, Any]) -> _Request:
    """Check a row now, so that no measurement is spent on a file with a mistake in it."""
    own = from_json(row.stated())
    options = shared | own
    key, parse = ("messages", parse_chat) if "messages" in own else ("prompt", parse_request)
    try:
        request = parse(options.pop(key), options, stream=True)
    except (TypeError, ValueError) as error:
        raise row.blamed(error) from error
    if request.n != 1:
        raise row.blamed(f"bench times one sample a request, but n is {request.n}")
    # EOS is all that a finished constraint allows.
    return _Request(shared | {"ignore_eos": not request.is_constrained} | own, row.name)


def _warmups(
    given: list[_Request], random_ones: Iterator[_Request], shared: dict[str, Any]
) -> Iterator[_Request]:
    """Load the tokenizer that the file needs, but leave none of its prompts in the cache."""
    text = "This request only warms up."
    if any("messages" in each.fields for each in given):
        return itertools.repeat(
            _Request(shared | {"messages": [{"role": "user", "content": text}]})
        )
    if any(isinstance(each.fields["prompt"], str) for each in given):
        return itertools.repeat(_Request(shared | {"prompt": text}))
    return random_ones


def arrival_times(rate: float | None) -> Iterator[float]:
    """Return the seconds at which independent callers would arrive, the same in every run."""
    if rate is None:
        return itertools.repeat(0)
    gaps = iter(partial(random.Random(0).expovariate, rate), None)
    return itertools.accumulate(gaps, initial=0)


def _jobs(
    client: AsyncSchedulerClient,
    requests: Iterator[_Request],
    count: int,
    rate: float | None = None,
) -> Iterator[Job]:
    for request, due_s in zip(itertools.islice(requests, count), arrival_times(rate), strict=False):
        yield Job(partial(_time, client, request), due_s, request.name)


async def _time(client: AsyncSchedulerClient, request: _Request) -> Timing:
    options = dict(request.fields)
    is_chat = "messages" in options
    stream: Callable[..., Any] = client.stream_chat if is_chat else client.stream
    start = time.perf_counter()
    async with stream(options.pop("messages" if is_chat else "prompt"), **options) as call:
        arrivals = [
            (time.perf_counter() - start, len(event.token_ids))
            async for event in call
            if isinstance(event, Delta) and event.token_ids
        ]
        result = await call.result()
    if was_aborted(result.completions):
        raise SchedulerError(ABORTED)
    if not arrivals:
        raise SchedulerError("the server generated no tokens")
    return Timing(arrivals, result.usage)


def _report(measured: Measured, as_json: bool) -> None:
    timings, errors = measured.timings, measured.errors
    if timings:
        figures = summarize(timings, measured.elapsed_s) | {"failed": len(errors)}
        (print_json if as_json else _print_table)(figures)
    if errors:
        count = len(errors) + len(timings) + measured.untimed
        raise click.ClickException(
            f"{len(errors)} of {count} requests failed, the first with: {one_line(errors[0])}"
        )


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
