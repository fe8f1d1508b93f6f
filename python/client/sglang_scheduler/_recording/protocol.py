"""Finds the protocol of a recording, by letting the client's own detection ask it."""

from collections.abc import Sequence
from typing import Any, TypeVar

from grpc import StatusCode

from sglang_scheduler._calls import detect
from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.schemas import split
from sglang_scheduler._wire.dialects import DIALECTS, VLLM_CONTROL_SERVICE, VLLM_NATIVE_SERVICE
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import SchedulerError, ServerError

_T = TypeVar("_T")


def protocol_of(calls: Sequence[Call], named: str = "") -> str:
    """Return `named` if it is given. It is a ValueError if the recording shows another.

    Without the calls of a client's detection, a recording shows its service but not the revision.
    """
    answered = [call for call in calls if call.replies]
    if described := _run(detect.by_reflection(), answered):
        possible = [described]
    else:
        served = {split(call.method)[0] for call in calls if call.status != "UNIMPLEMENTED"}
        possible = [each for each in DIALECTS.values() if served & set(services_of(each.name))]
    names = [each.name for each in possible]
    if named and names and named not in names:
        raise ValueError(f"the recording is of {' or '.join(names)}")
    probed = _run(detect.by_probes(), answered).name
    return named or (probed if probed in names or not names else names[0])


def services_of(protocol: str) -> tuple[str, ...]:
    service = DIALECTS[protocol].service
    return (service, VLLM_CONTROL_SERVICE) if service == VLLM_NATIVE_SERVICE else (service,)


def _run(routine: Routine[_T], calls: Sequence[Call]) -> _T:
    try:
        step = next(routine)
        while True:
            assert isinstance(step, Rpc)
            try:
                answer = _answer(step, calls)
            except SchedulerError as error:
                step = routine.throw(error)
            else:
                step = routine.send(answer)
    except StopIteration as end:
        result: _T = end.value
        return result


def _answer(rpc: Rpc[Any], calls: Sequence[Call]) -> Any:
    for call in calls:
        if call.method == rpc.path and call.requests == [rpc.payload]:
            return rpc.decode(call.replies)
    raise ServerError(StatusCode.UNIMPLEMENTED, "it was not recorded")
