"""`calibrate`: fits a timing profile to a live worker, for `sglang-ref-server --sim-profile`."""

import asyncio
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from sglang_scheduler._timing_profile import Profile
from sglang_scheduler.cli._numbers import finite
from sglang_scheduler.cli._server_options import ServerOptions, with_server
from sglang_scheduler.cli._terminal import note, one_line
from sglang_scheduler.cli.calibrate import probes
from sglang_scheduler.cli.calibrate.fit import fit, fitted_ms, relative_error
from sglang_scheduler.cli.calibrate.observations import Observation, observe
from sglang_scheduler.cli.calibrate.output import refuse_to_replace, writable, write
from sglang_scheduler.cli.calibrate.survey import Survey
from sglang_scheduler.cli.calibrate.worker import Worker, describe

_PATIENCE_S = 120  # A request may outlast --seconds by this much, on a very slow worker.
_PROGRESS_LINES = 12
_POOR_FIT = 0.15
_BUSY = "the worker has other requests, whose time would be taken for that of ours"


@click.command()
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=writable,
    help="The profile to write.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    default=60.0,
    callback=finite,
    help="About how long to measure. More time allows longer prompts and larger batches.",
)
@click.option(
    "--context-length",
    type=click.IntRange(64),
    help="Most tokens of prompt plus output in a request.  [default: the worker's]",
)
@with_server
def calibrate(
    server: ServerOptions, output: Path, seconds: float, context_length: int | None
) -> None:
    """Fit a timing profile to an idle worker, for the server's --sim-profile."""
    with server.connect() as client:
        worker = describe(client, context_length)
    if worker.is_busy:
        refuse_to_replace(output, _BUSY)
        note(_BUSY)
    for doubt in worker.doubts:
        note(doubt)
    traces = asyncio.run(_measure(server, worker, seconds))
    observations = [each for trace in traces for each in observe(trace)]
    profile = fit(observations, worker.profile)
    errors = sorted(relative_error(profile, each) for each in observations)
    median, ninth_decile = statistics.median(errors), errors[len(errors) * 9 // 10]
    verdict = (
        f"Of {len(errors)} measurements, half are within {median:.0%} of the fit, "
        f"and nine in ten within {ninth_decile:.0%}."
    )
    if worker.is_busy:
        verdict += " The worker had other requests, so these times are not its own."
    click.echo("\n".join(_table(profile, observations)))
    click.echo(f"\n{verdict}")
    if median > _POOR_FIT:
        refuse_to_replace(output, "that is a poor fit")
        click.echo("That is a poor fit. See that the worker is idle, or give more --seconds.")
    origin = f"Fitted to {one_line(worker.model) or 'a worker'}."
    write(output, replace(profile, note=f"{origin} {verdict}").to_json())
    click.echo(f"Wrote {output}, for: sglang-ref-server --model-path sim --sim-profile {output}")


async def _measure(server: ServerOptions, worker: Worker, seconds: float) -> list[probes.Trace]:
    due_s = 0.0

    async def send(probe: probes.Probe, streams: int) -> probes.Trace:
        nonlocal due_s
        if survey.spent_s >= due_s:
            due_s = survey.spent_s + seconds / _PROGRESS_LINES
            shape = f"{probe.requests} x {probe.prompt_tokens} prompt tokens"
            note(f"{survey.spent_s:.0f} s of about {seconds:g}: timing {shape}")
        return await probes.send(client, probe, streams, seconds + _PATIENCE_S)

    async with server.connect_async() as client:
        survey = Survey(send, worker, seconds)
        return await survey.run()


def _table(profile: Profile, observations: Sequence[Observation]) -> Iterator[str]:
    """The range of a row's repeats shows noise, and its distance from the fit a wrong shape."""
    groups: defaultdict[tuple[int, int], list[Observation]] = defaultdict(list)
    for each in observations:
        groups[each.steps[0].decoded_tokens, each.prompt_tokens].append(each)
    yield f"{'ms':24}{'prompt':>7}{'fitted':>10}{'median':>10}{'least':>10}{'most':>10}"
    for (sequences, prompt_tokens), group in sorted(groups.items()):
        title = f"a step that decodes {sequences}" if sequences else "the first token"
        times = [each.ms for each in group]
        fitted = statistics.median(fitted_ms(profile, each) for each in group)
        figures = (fitted, statistics.median(times), min(times), max(times))
        yield f"{title:24}{prompt_tokens:7}" + "".join(f"{ms:10.1f}" for ms in figures)
