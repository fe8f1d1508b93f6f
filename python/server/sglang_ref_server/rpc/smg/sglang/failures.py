"""A failure in the form that a revision gives it."""

import logging
from collections.abc import Iterable

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import (
    CallError,
    Infeasible,
    NoValidToken,
    ScriptedError,
    ScriptedStatus,
    quote,
)
from .dialects import Dialect

_log = logging.getLogger(__name__)


def is_in_band(error: CallError, dialect: Dialect) -> bool:
    by_habit = dialect.errors_in_band and not isinstance(error, ScriptedStatus)
    return by_habit or isinstance(error, ScriptedError)


def as_status(error: CallError, dialect: Dialect) -> CallError:
    if isinstance(error, ScriptedStatus):
        return error
    if isinstance(error, NoValidToken):
        error.trailers = dialect.no_valid_token_trailers
    if error.code is StatusCode.RESOURCE_EXHAUSTED and dialect.full_queue_is_unavailable:
        error.code = StatusCode.UNAVAILABLE
    return error


def as_messages(
    error: CallError, request_id: str, open_indexes: Iterable[int]
) -> list[pb.GenerateResponse]:
    if not isinstance(error, Infeasible | NoValidToken):
        code = error.http_status if isinstance(error, ScriptedError) else 500
        failure = pb.GenerateError(message=error.message, http_status_code=str(code))
        return [pb.GenerateResponse(request_id=request_id, error=failure)]
    _log.warning('%s ends in a bare "abort": %s', quote(request_id), error.message)
    completes = (pb.GenerateComplete(index=i, finish_reason="abort") for i in open_indexes)
    return [pb.GenerateResponse(request_id=request_id, complete=each) for each in completes]


def as_embed_reply(error: CallError, request_id: str) -> pb.EmbedResponse:
    failure = pb.EmbedError(message=error.message, code="INTERNAL_ERROR")
    return pb.EmbedResponse(request_id=request_id, error=failure)
