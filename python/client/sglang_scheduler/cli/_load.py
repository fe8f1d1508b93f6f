"""Sends a load of requests, each when it is due or when a place is free, and times them."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

import click

from sglang_scheduler import Usage
from sglang_scheduler.cli._server_options import REQUEST_ERRORS, is_unreachable

_PROGRESS_INTERVAL_S = 0.2


@dataclass(frozen=True, slots=True)
class Timing:
    """What was measured of one request."""

    arrivals: list[tuple[float, int]]
    """Each message has an entry: the seconds since the call began, and its count of tokens."""
    usage: Usage


@dataclass(frozen=True, slots=True)
class Job:
    """One request of a load."""

    send: Callable[[], Awaitable[Timing | None]]
    """This returns None for a request that was ended on purpose."""
    due_s: float = 0
    """It is sent no sooner than this long after the load's start."""
    name: str = ""
    """An error begins with this."""


@dataclass(slots=True)
class Measured:
    """What became of a load's requests."""

    timings: list[Timing] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    untimed: int = 0
    elapsed_s: float = 0


async def measure(
    jobs: Iterable[Job], count: int, concurrency: int | None, *, is_shown: bool = True
) -> Measured:
    """Send `count` jobs in their order, with at most `concurrency` in flight if that is given.

    A failure is counted, unless it shows that there is no server.
    """
    measured = Measured()
    places = asyncio.Semaphore(concurrency or count)
    running: set[asyncio.Task[None]] = set()
    finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(job: Job) -> None:
        try:
            if timing := await job.send():
                measured.timings.append(timing)
            else:
                measured.untimed += 1
        except REQUEST_ERRORS as error:
            if is_unreachable(error) and not measured.timings:
                raise
            measured.errors.append(f"{job.name}: {error}" if job.name else str(error))
        places.release()

    async def launch() -> None:
        for job in jobs:
            # Each wait is measured from the start, so that lateness does not add up.
            if (wait_s := start + job.due_s - time.perf_counter()) > 0:
                await asyncio.sleep(wait_s)
            await places.acquire()
            begin(asyncio.create_task(run(job)))

    def begin(task: asyncio.Task[None]) -> None:
        running.add(task)
        task.add_done_callback(end)

    def end(task: asyncio.Task[None]) -> None:
        running.discard(task)
        error = None if task.cancelled() else task.exception()
        if finished.done():
            return
        if error:
            finished.set_exception(error)
        elif not running:
            measured.elapsed_s = time.perf_counter() - start
            finished.set_result(None)

    progress = asyncio.create_task(_show_progress(measured, count if is_shown else 0))
    start = time.perf_counter()
    begin(asyncio.create_task(launch()))
    try:
        await finished
    finally:
        for task in (left := [progress, *running]):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)
    return measured


async def _show_progress(measured: Measured, count: int) -> None:
    """Redraw a bar now and then, as drawing it for each request would delay the others."""
    if not count or not sys.stderr.isatty():
        return
    with click.progressbar(length=count, show_pos=True, file=sys.stderr) as bar:

        def draw() -> None:
            bar.update(len(measured.timings) + len(measured.errors) + measured.untimed - bar.pos)

        try:
            while True:
                await asyncio.sleep(_PROGRESS_INTERVAL_S)
                draw()
        finally:
            draw()
