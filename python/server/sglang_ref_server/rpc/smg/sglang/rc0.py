"""The codec of sglang 0.5.3rc0. Its Generate has other replies than any later revision's."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace

from google.protobuf.message import Message

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as superset
from sglang_scheduler.proto.sglang_0_5_3rc0 import sglang_scheduler_pb2 as pb

from ....worker import limits
from ....worker.errors import CallError, ErrorKind, as_call_error
from ....worker.generation.framing import Reply
from ....worker.generation.params import GenerateParams
from ....worker.worker import Worker
from ...caller import Caller
from ...service import Ports, Service, streaming_with_caller
from ..shared.call_info import call_info
from . import failures, servicer
from .dialects import dialect_of
from .requests import decode_generate
from .translate import Translator


def services(worker: Worker, ports: Ports) -> list[Service]:
    (service,) = servicer.services(worker, ports)
    generate = streaming_with_caller(pb.GenerateRequest, _GenerateRpc(worker).generate)
    return [replace(service, methods={**service.methods, "Generate": generate})]


class _GenerateRpc:
    """Streams one sample, whatever the request says, since the engine knows no other way."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._dialect = worker, dialect_of(worker.deployment.config)
        self._translator = Translator(self._dialect)

    async def generate(
        self, message: pb.GenerateRequest, caller: Caller
    ) -> AsyncGenerator[Message, None]:
        dialect, request_id = self._dialect, message.request_id[: limits.NAME_CHARS]
        caller.gets_versions = dialect.has_additions
        info = call_info("Generate", message, caller)
        replies = self._worker.generate(caller, info, lambda: self._decode(message), dialect.stream)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    for response in _encode(reply):
                        yield response
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), dialect):
                raise failures.as_status(failure, dialect) from None
            (ending,) = failures.as_messages(failure, request_id, [0], [], dialect)
            if ending.HasField("error"):
                yield self._translator.narrow(ending, pb.GenerateResponse)
            else:
                yield _complete(request_id, [], is_abort=True)

    def _decode(self, message: pb.GenerateRequest) -> GenerateParams:
        if self._dialect.generate_always_fails:
            raise CallError(ErrorKind.INTERNAL, "Generate is broken in this release")
        widened = self._translator.widen(message, superset.GenerateRequest)
        widened.stream = True
        return decode_generate(widened, self._dialect, self._worker.deployment.config)


def _encode(reply: Reply) -> Iterator[pb.GenerateResponse]:
    """Each token gets a chunk that counts only itself, and the last is in the complete instead."""
    request_id, finish = reply.update.request.request_id, reply.update.finish
    ids = [token.token_id for token in reply.tokens]
    for token_id in ids[:-1] if finish else ids:
        chunk = pb.GenerateStreamChunk(token_id=token_id, completion_tokens=1)
        yield pb.GenerateResponse(request_id=request_id, chunk=chunk)
    if finish:
        yield _complete(request_id, ids[-1:], is_abort=finish.reason == "abort")


def _complete(request_id: str, ids: list[int], *, is_abort: bool) -> pb.GenerateResponse:
    """The engine says STOP at the token limit too."""
    reason = pb.GenerateComplete.ABORT if is_abort else pb.GenerateComplete.STOP
    complete = pb.GenerateComplete(output_ids=ids, finish_reason=reason)
    return pb.GenerateResponse(request_id=request_id, complete=complete)
