"""Generate and Abort."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import NoReturn

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end.merging import Replies, merged
from ...worker.errors import CallError, ErrorKind, ScriptedStatus, as_call_error, invalid
from ...worker.generation.framing import Reply, StreamFormat
from ...worker.generation.params import GenerateParams
from ...worker.worker import Worker
from ..call_info import call_info
from ..caller import Caller
from . import batch
from .dialects import Dialect
from .requests import RequestDecoder
from .responses import FrameWriter, error_item
from .unserved import Hints

_FRAMES = StreamFormat(ending="withheld")  # The frame with the last tokens has the finish too.


class GenerationRpcs:
    """Each prompt of a batch is a call of its own to the worker, its rules and its journal."""

    def __init__(self, worker: Worker, dialect: Dialect, hints: Hints) -> None:
        self._worker, self._dialect = worker, dialect
        self._decoder = RequestDecoder(worker, dialect, hints)

    async def generate(
        self, message: pb.GenerateRequest, caller: Caller
    ) -> AsyncGenerator[pb.GenerateStreamItem, None]:
        caller.gets_versions = False  # The frames have them.
        streams, is_batch = self._streams(message, caller), batch.is_batch(message)
        writer = partial(FrameWriter, message, self._worker.deployment, self._dialect)
        writers = {place: writer() for place in range(len(streams))}
        async with contextlib.aclosing(merged(streams)) as arrivals:
            async for place, arrival in arrivals:
                index = place if is_batch else None
                if isinstance(arrival, Reply):  # Only a rule gives it an index of its own.
                    yield writers[place].item(arrival, arrival.index or index)
                    continue
                del writers[place]  # It holds the prompt's whole output.
                if arrival is not None:
                    yield error_item(_in_band(as_call_error(arrival)), index)

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        if bool(message.rid) == message.abort_all:
            raise invalid("rid, abort_all", "exactly one of them must be set")
        if message.rid:
            found = await self._worker.abort(message.rid, self._dialect.semantics)
            return pb.AbortResponse(success=found)
        self._worker.abort_all()
        await self._worker.settled_load()
        return pb.AbortResponse(success=True)

    def _streams(self, message: pb.GenerateRequest, caller: Caller) -> list[Replies]:
        def stream(index: int, request_id: str, translate: Callable[[], GenerateParams]) -> Replies:
            prompt_of = partial(batch.prompt_of, index)
            info = call_info("Generate", request_id, message, caller, prompt_of)
            return self._worker.generate(caller, info, translate, _FRAMES)

        ids = [message.rid.one]
        try:
            ids = batch.request_ids(message, keeps_empty=self._dialect.semantics.allows_empty_id)
            self._decoder.check_unserved(message)
        except CallError as error:  # It goes through the worker, to be journaled.
            return [stream(index, each, partial(_raise, error)) for index, each in enumerate(ids)]
        decode = partial(self._decoder.decode, message)
        return [stream(index, each, partial(decode, index, each)) for index, each in enumerate(ids)]


def _raise(error: CallError) -> NoReturn:
    raise error


def _in_band(error: CallError) -> CallError:
    """Return an error that ends one prompt, and raise one that ends the call with a status."""
    if isinstance(error, batch.Malformed | ScriptedStatus) or error.kind is ErrorKind.UNAVAILABLE:
        raise error
    return error
