"""A failure in the form that a revision gives it."""

import logging
from collections.abc import Iterable

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import CallError, Infeasible, ScriptedError, ScriptedStatus, Stuck, quote
from .dialects import Habits

_log = logging.getLogger(__name__)


def is_in_band(error: CallError, habits: Habits) -> bool:
    by_habit = habits.errors_in_band and not isinstance(error, ScriptedStatus)
    return by_habit or isinstance(error, ScriptedError)


def as_status(error: CallError, habits: Habits) -> CallError:
    if isinstance(error, ScriptedStatus):
        return error
    if isinstance(error, Stuck):
        error.trailers = habits.stuck_trailers
    if error.code is StatusCode.RESOURCE_EXHAUSTED and habits.full_queue_is_unavailable:
        error.code = StatusCode.UNAVAILABLE
    return error


def as_messages(
    error: CallError, request_id: str, open_indexes: Iterable[int]
) -> list[pb.GenerateResponse]:
    if not isinstance(error, Infeasible | Stuck):
        code = error.http_status if isinstance(error, ScriptedError) else 500
        failure = pb.GenerateError(message=error.message, http_status_code=str(code))
        return [pb.GenerateResponse(request_id=request_id, error=failure)]
    _log.warning('%s ends in a bare "abort": %s', quote(request_id), error.message)
    completes = (pb.GenerateComplete(index=i, finish_reason="abort") for i in open_indexes)
    return [pb.GenerateResponse(request_id=request_id, complete=each) for each in completes]


def as_embed_reply(error: CallError, request_id: str) -> pb.EmbedResponse:
    failure = pb.EmbedError(message=error.message, code="INTERNAL_ERROR")
    return pb.EmbedResponse(request_id=request_id, error=failure)
