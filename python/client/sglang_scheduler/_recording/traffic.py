"""Picks from a recording the requests that can be sent to a live worker again, and their times."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from sglang_scheduler._recording import ids, schemas
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.endings import is_finished
from sglang_scheduler._recording.secret_text import REDACTED

# Only these are sent, so an RPC that changes a worker cannot slip through by being new.
_INFERENCE_RPCS = ("Generate", "GenerateStream", "Embed", "OpenAiScore")
_OF_A_PAIR = "part of a prefill and decode pair"
_TIED_BY_FIELD = {
    "session_params": "part of a session",
    "disaggregated_params": _OF_A_PAIR,
    "bootstrap_host": _OF_A_PAIR,
    "kv_transfer_params": _OF_A_PAIR,
    "kv_transfer_params_json": _OF_A_PAIR,
}


@dataclass(slots=True)
class Arrival:
    """One request, and what its caller did afterwards. The delays count from its sending."""

    method: str
    request: bytes
    due_s: float
    timeout_s: float | None
    cancel_after_s: float | None
    abort_after_s: float | None = None


@dataclass(frozen=True, slots=True)
class Traffic:
    arrivals: list[Arrival]
    left_out: collections.Counter[str]
    """This counts the other calls by the reason."""


def traffic_in(calls: Sequence[Call], protocol: str) -> Traffic:
    """Each run of the recorder follows the last request of the run before it, without a pause."""
    traffic = Traffic([], collections.Counter())
    for _, run in itertools.groupby(calls, lambda call: call.run):
        offset_s = traffic.arrivals[-1].due_s if traffic.arrivals else 0
        traffic.arrivals.extend(_arrivals(run, offset_s, protocol, traffic.left_out))
    return traffic


def _arrivals(
    run: Iterator[Call], offset_s: float, protocol: str, left_out: collections.Counter[str]
) -> list[Arrival]:
    arrivals: list[Arrival] = []
    # Each arrival comes with the time at which it had its whole answer.
    by_id: dict[str, list[tuple[Arrival, float]]] = collections.defaultdict(list)
    origin = None
    for call in run:
        named = ids.request_ids(call.method, call.requests[0]) if call.requests else []
        at = call.started_at or 0
        is_abort = schemas.split(call.method)[1] == "Abort"
        if is_abort and origin is not None and any(map(by_id.get, named)):
            for arrival, answered_s in itertools.chain(*(by_id.pop(each, ()) for each in named)):
                if (after_s := at - origin - arrival.due_s) < answered_s:
                    arrival.abort_after_s = after_s
        elif reason := _why_not(call, protocol):
            left_out[reason] += 1
        else:
            origin = at - offset_s if origin is None else origin
            # Gateways cancel or abort a call that has its answer. Doing so at the recorded time
            # would drop each request that this worker takes longer over.
            is_answered = is_finished(call, protocol)
            answered_s = _last_reply_s(call) if is_answered else math.inf
            left_at = call.duration_s if call.status == "CANCELLED" and not is_answered else None
            arrival = Arrival(call.method, call.requests[0], at - origin, call.timeout_s, left_at)
            arrivals.append(arrival)
            for each in named:
                by_id[each].append((arrival, answered_s))
    return arrivals


def _last_reply_s(call: Call) -> float:
    return max(call.reply_times_s, default=call.duration_s or math.inf)


def _why_not(call: Call, protocol: str) -> str | None:
    types = schemas.message_types(call.method, protocol)
    if types is None or schemas.split(call.method)[1] not in _INFERENCE_RPCS:
        return "not inference"
    if call.started_at is None:
        return "recorded without timing"
    if not call.requests:
        return "recorded without a request"
    if REDACTED.encode() in call.requests[0]:
        return "stored without a credential"
    try:
        request = types[0].FromString(call.requests[0])
    except DecodeError:
        return None  # The worker refuses it, as it did then.
    # vLLM's own service keeps the fields of a transfer one level down.
    fields = [*request.ListFields(), *getattr(request, "kv", request).ListFields()]
    return next(filter(None, (_TIED_BY_FIELD.get(field.name) for field, _ in fields)), None)
