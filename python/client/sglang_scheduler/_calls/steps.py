"""Work without its I/O, so that one body of logic serves threads and asyncio alike.

A routine is a generator. It yields each step that blocks, and a client sends back the step's
result or throws in its error.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from sglang_scheduler._input.request import Request
from sglang_scheduler._wire.rpc import Exchange, Rpc

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Once:
    """A routine that learns something for all callers, so that only one may run it at a time."""

    routine: "Routine[Any]"


@dataclass(frozen=True, slots=True)
class Gather:
    """Gives each routine's result or error, in order."""

    routines: "Sequence[Routine[Any]]"
    concurrency: int
    on_done: Callable[[], object] = lambda: None


@dataclass(frozen=True, slots=True)
class Sleep:
    seconds: float


# A Request is generated whole. A function is too slow for an event loop.
Step: TypeAlias = Rpc[Any] | Exchange[Any] | Request | Once | Gather | Sleep | Callable[[], Any]
Routine: TypeAlias = Generator[Step, Any, _T]
