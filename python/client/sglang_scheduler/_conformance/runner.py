"""Finds the checks, picks among them and runs them."""

import fnmatch
import importlib
import inspect
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Failed, Skipped, clip

_TOPICS = (
    *("info", "stream", "parallel", "usage", "logprobs", "scoring", "sampling", "stops"),
    *("text", "batch", "limits", "validation", "constraints", "cache", "abort", "embed"),
    "transport",
)
Outcome = Literal["passed", "failed", "skipped", "known"]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    function: Callable[[Target], None]


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    outcome: Outcome
    message: str
    duration_s: float


def all_checks() -> list[Check]:
    """Find every check. The function `check_a_b` in checks/topic.py is named "topic/a-b".

    Users keep these names in their files of known failures, so a name must never change.
    """
    checks = []
    for topic in _TOPICS:
        module = importlib.import_module(f"{__package__}.checks.{topic}")
        for name, function in vars(module).items():
            if name.startswith("check_") and inspect.isfunction(function):
                path = f"{topic}/{name.removeprefix('check_').replace('_', '-')}"
                checks.append(Check(path, function))
    return checks


def select(checks: Sequence[Check], only: Sequence[str], skip: Sequence[str]) -> list[Check]:
    """Pick checks by name, topic or glob. A pattern that fits nothing is taken for a typo."""

    def named_by(patterns: Iterable[str]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            globs = (pattern, f"{pattern.rstrip('/')}/*")
            found = {c.name for c in checks if any(fnmatch.fnmatchcase(c.name, g) for g in globs)}
            if not found:
                raise ValueError(f"no check matches {pattern!r}; --list shows the names")
            names |= found
        return names

    if not (chosen := named_by(only or ["*"]) - named_by(skip)):
        raise ValueError("the filters leave no check to run")
    return [check for check in checks if check.name in chosen]


def run(check: Check, target: Target, known_failures: Collection[str] = ()) -> Result:
    started = time.monotonic()
    outcome, message = _attempt(check, target)
    try:
        target.expect_reachable()
    except Failed as failure:
        # Nothing that a dead server did or did not say is a pass, a skip or a known failure.
        message = f"{message}\n{failure}" if outcome == "failed" else str(failure)
        outcome = "failed"
    else:
        if check.name in known_failures and outcome == "failed":
            outcome = "known"
        elif check.name in known_failures and outcome == "passed":
            outcome, message = "failed", "it passes now: take it out of the known failures"
    return Result(check.name, outcome, message, time.monotonic() - started)


def _attempt(check: Check, target: Target) -> tuple[Outcome, str]:
    try:
        check.function(target)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as failure:
        return "failed", str(failure)
    except (LookupError, ValueError, ArithmeticError) as error:
        # Perhaps a list was too short. The check that is about that list explains it better.
        return "failed", f"the reply has a shape that this check cannot read: {clip(repr(error))}"
    finally:
        target.end_work()
    return "passed", ""
