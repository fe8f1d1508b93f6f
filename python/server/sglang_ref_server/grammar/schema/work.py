"""The fuel that preparing schemas may use, and what it has to report."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from dataclasses import dataclass, field


class TooMuchWork(Exception):
    """The fuel has run out, so the work belongs in a process that can be killed."""


@dataclass
class Work:
    """The account of one translation, on the thread that makes it. A unit is a few microseconds."""

    fuel: float = math.inf
    unenforced: list[str] = field(default_factory=list)


_CURRENT: contextvars.ContextVar[Work | None] = contextvars.ContextVar("work", default=None)


@contextlib.contextmanager
def accounted(fuel: float = math.inf) -> Iterator[Work]:
    """Charge every schema that is prepared in the block to one account."""
    token = _CURRENT.set(work := Work(fuel))
    try:
        yield work
    finally:
        _CURRENT.reset(token)


def spend(units: float = 1) -> None:
    if work := _CURRENT.get():
        work.fuel -= units
        if work.fuel < 0:
            raise TooMuchWork


def report_unenforced(what: str) -> None:
    if work := _CURRENT.get():
        work.unenforced.append(what)
