"""Finds the protocol of a recording, by letting the client's own detection ask it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from grpc import StatusCode

from sglang_scheduler._calls import detect
from sglang_scheduler._calls.steps import Step, run_blocking
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.schemas import split
from sglang_scheduler._wire.dialects import DIALECTS, VLLM_CONTROL_SERVICE, VLLM_NATIVE_SERVICE
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError


def protocol_of(calls: Sequence[Call], named: str = "") -> str:
    """Return `named` if it is given. It is a ValueError if the recording shows another.

    Without the calls of a client's detection, a recording shows its service but not the revision.
    """
    ask = partial(_answer, [call for call in calls if call.replies])
    if described := run_blocking(detect.by_reflection(), ask):
        possible = [described]
    else:
        served = {split(call.method)[0] for call in calls if call.status != "UNIMPLEMENTED"}
        possible = [each for each in DIALECTS.values() if served & set(services_of(each.name))]
    names = [each.name for each in possible]
    if named and names and named not in names:
        raise ValueError(f"the recording is of {' or '.join(names)}")
    probed = run_blocking(detect.by_probes(), ask).name
    return named or (probed if probed in names or not names else names[0])


def services_of(protocol: str) -> tuple[str, ...]:
    service = DIALECTS[protocol].service
    return (service, VLLM_CONTROL_SERVICE) if service == VLLM_NATIVE_SERVICE else (service,)


def _answer(calls: Sequence[Call], rpc: Step) -> Any:
    assert isinstance(rpc, Rpc)
    for call in calls:
        if call.method == rpc.path and call.requests == [rpc.payload]:
            return rpc.decode(call.replies)
    raise ServerError(StatusCode.UNIMPLEMENTED, "it was not recorded")
