"""Work without its I/O, so that one body of logic serves threads and asyncio alike.

A routine is a generator. It yields each step that blocks, and a connection sends back the step's
result or throws in its error.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from sglang_scheduler._input.request import Request
from sglang_scheduler._wire.rpc import Exchange, Query
from sglang_scheduler.errors import SchedulerError

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Once:
    """Runs a routine that learns something for all of a client's callers, one caller at a time.

    The routine first looks whether an earlier caller has done its work. It must not yield another
    `Once`, which would wait for it.
    """

    routine: "Routine[Any]"


@dataclass(frozen=True, slots=True)
class Gather:
    """Runs routines concurrently, and gives each one's result or error, in order."""

    routines: "Sequence[Routine[Any]]"
    concurrency: int
    on_done: Callable[[], object] = lambda: None


@dataclass(frozen=True, slots=True)
class Sleep:
    """Waits, without blocking an event loop."""

    seconds: float


# A Request is generated whole. A function is work that is too slow for an event loop, so asyncio
# runs it in a thread.
Step: TypeAlias = Query[Any] | Exchange[Any] | Request | Once | Gather | Sleep | Callable[[], Any]
Routine: TypeAlias = Generator[Step, Any, _T]


def run_blocking(routine: Routine[_T], take: Callable[[Step], Any]) -> _T:
    """Run a routine to its end on this thread. `take` returns a step's result, or raises."""
    try:
        step = next(routine)
        while True:
            try:
                result = take(step)
            except SchedulerError as error:
                step = routine.throw(error.with_traceback(None))
            else:
                step = routine.send(result)
    except StopIteration as done:
        value: _T = done.value
        return value
