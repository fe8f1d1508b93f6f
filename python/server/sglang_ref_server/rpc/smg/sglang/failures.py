"""A failure in the form that a revision gives it."""

import logging
from collections.abc import Sequence

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.events import Update
from ....worker.errors import (
    CallError,
    EngineDeath,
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
    by_dialect = dialect.errors_in_band and not isinstance(error, ScriptedStatus | EngineDeath)
    return by_dialect or isinstance(error, ScriptedError)


def as_status(error: CallError, dialect: Dialect) -> Status:
    status = status_of(error)
    if isinstance(error, NoValidToken):
        status.trailers = dialect.no_valid_token_trailers
    if error.kind is ErrorKind.EXHAUSTED and dialect.full_queue_is_unavailable:
        status.code = StatusCode.UNAVAILABLE
    return status


def as_messages(
    error: CallError,
    request_id: str,
    open_indexes: Sequence[int],
    dummy_run: Sequence[Update],
    dialect: Dialect,
) -> list[pb.GenerateResponse]:
    """`dummy_run` has the updates of the request that ran in place of this one, if any did."""
    if not isinstance(error, Infeasible | NoValidToken):
        code = error.http_status if isinstance(error, ScriptedError) else 500
        failure = pb.GenerateError(
            message=error.message, http_status_code=str(code), details=_details(error, dialect)
        )
        return [pb.GenerateResponse(request_id=request_id, error=failure)]
    _log.warning('%s ends in "abort": %s', quote(request_id), error.message)
    completes = [pb.GenerateComplete(index=i, finish_reason="abort") for i in open_indexes]
    for complete, update in zip(completes, dummy_run, strict=False):
        complete.output_ids.extend(token.token_id for token in update.tokens)
        complete.prompt_tokens = len(update.request.prompt)
        complete.completion_tokens = len(update.tokens)
    return [pb.GenerateResponse(request_id=request_id, complete=each) for each in completes]


def as_abort_error(request_id: str) -> pb.GenerateResponse:
    failure = pb.GenerateError(message="the request was aborted", http_status_code="499")
    return pb.GenerateResponse(request_id=request_id, error=failure)


def as_embed_reply(error: CallError, request_id: str, dialect: Dialect) -> pb.EmbedResponse:
    details = _details(error, dialect)
    failure = pb.EmbedError(message=error.message, code="INTERNAL_ERROR", details=details)
    return pb.EmbedResponse(request_id=request_id, error=failure)


def _details(error: CallError, dialect: Dialect) -> str:
    """The traceback is made up, since a true one would show callers this machine's paths."""
    if not dialect.shows_traceback or isinstance(error, ScriptedError):
        return ""
    frame = 'File "<stand-in>", line 1, in <module>'
    return f"Traceback (most recent call last):\n  {frame}\nValueError: {error.message}\n"
