"""A failure in the form that a revision gives it."""

import logging
from collections.abc import Iterable

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import (
    CallError,
    ErrorKind,
    Infeasible,
    NoValidToken,
    ScriptedError,
    ScriptedStatus,
    quote,
)
from ...status import Status, status_of
from .dialects import Dialect

_log = logging.getLogger(__name__)


def is_in_band(error: CallError, dialect: Dialect) -> bool:
    by_dialect = dialect.errors_in_band and not isinstance(error, ScriptedStatus)
    return by_dialect or isinstance(error, ScriptedError)


def as_status(error: CallError, dialect: Dialect) -> Status:
    status = status_of(error)
    if isinstance(error, NoValidToken):
        status.trailers = dialect.no_valid_token_trailers
    if error.kind is ErrorKind.EXHAUSTED and dialect.full_queue_is_unavailable:
        status.code = StatusCode.UNAVAILABLE
    return status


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
