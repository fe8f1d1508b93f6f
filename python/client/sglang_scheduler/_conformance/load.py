"""What a server's load figures can show about its engine.

The figures may be a snapshot that is renewed by the clock, or after some steps of the engine. So a
zero shows that work has ended only if the same figures had counted that work.
"""

import contextlib
import time
from typing import Any

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped

_STALE_STEPS = 32  # SGLang renews its snapshot every 15 steps.
_STEPS_IN_A_POLL = 4


def need_figures(target: Target) -> None:
    """A count of open calls will not do, since it falls to 0 whether or not the engine stops."""
    try:
        target.adapter.loads()
    except Skipped as reason:
        raise Skipped(f"only load figures can show the engine's work, and {reason}") from None


def need_idle(target: Target) -> None:
    if requests_left(target):
        raise Skipped("the server is busy with other requests")


def is_counted(target: Target, call: Call[Any], samples: int = 1) -> bool:
    """Read a stream until the figures count it. False means that it ended, or they never did."""
    deadline = time.monotonic() + target.settings.settle_s
    steps = 0
    while steps <= _STALE_STEPS or time.monotonic() < deadline:
        if not all(call.read() for _ in range(_STEPS_IN_A_POLL * samples)):
            return False
        if _in_flight(target):
            return True
        steps += _STEPS_IN_A_POLL
    return False


def requests_left(target: Target) -> int:
    """Wait for the server to fall idle. Returns the requests that it still has."""
    if not _settle(target):
        return 0
    # The engine may be slow, or its figures may wait for steps. A request outlasts both.
    target.sample(tokens=_STALE_STEPS)
    return _settle(target)


def _settle(target: Target) -> int:
    deadline = time.monotonic() + target.settings.settle_s
    while (count := _in_flight(target)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return count


def _in_flight(target: Target) -> int:
    with contextlib.suppress(Skipped):
        return sum(each.running + each.waiting for each in target.adapter.loads())
    return target.adapter.server_info().active_requests
