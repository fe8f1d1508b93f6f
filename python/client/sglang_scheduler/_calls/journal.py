"""Waiting on a journal, for both admin clients."""

from typing import get_args

from grpc import StatusCode

from sglang_scheduler import _checks
from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._wire import admin
from sglang_scheduler.errors import JournalTimeoutError, ServerError
from sglang_scheduler.journal import Call, CallState

# The wait ends soon enough that a test fails with the journal, and not by its CI's time limit.
WAIT_TIMEOUT_S = 10.0
LAST_LOOK_TIMEOUT_S = 5.0
_MOST_CALLS_SHOWN = 20


def wait(count: int, state: CallState) -> Routine[list[Call]]:
    if state not in (states := get_args(CallState)):
        raise ValueError(f"state must be one of {', '.join(states)}, got {_checks.shown(state)}")
    calls = yield admin.read_journal(_checks.integer(0)("count", count), state)
    return _those(calls, state)


def last_look(error: ServerError, count: int, state: CallState) -> Routine[list[Call]]:
    """Say what did happen after a `wait` has failed. This needs a deadline of its own."""
    if error.code is not StatusCode.DEADLINE_EXCEEDED:
        raise error
    calls: list[Call] = yield admin.read_journal()
    if len(found := _those(calls, state)) >= count:
        return found
    summary = f"waited for {count} {state} call{'s' * (count != 1)}, but the journal "
    summary += f"has {len(found)}. Its latest calls:" if calls else "is empty"
    lines = [summary, *(f"  {call}" for call in calls[-_MOST_CALLS_SHOWN:])]
    raise JournalTimeoutError(error.code, "\n".join(lines), calls) from None


def _those(calls: list[Call], state: CallState) -> list[Call]:
    if state == "ended":
        return [call for call in calls if call.outcome not in ("running", "stalled")]
    return [call for call in calls if state in ("arrived", call.outcome)]
