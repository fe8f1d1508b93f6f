"""Generate as sglang 0.5.3rc0 has it. Its other calls are those of the next revision."""

import dataclasses
from collections.abc import Sequence

from google.protobuf.message import Message

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import status
from sglang_scheduler._wire.rpc import Rpc, parse
from sglang_scheduler._wire.smg.reader import Reader
from sglang_scheduler._wire.smg.sglang import SglangCodec, sampling_params, without_zeros
from sglang_scheduler.errors import ProtocolError
from sglang_scheduler.proto.sglang_0_5_3rc0 import sglang_scheduler_pb2 as pb


class _Rc0Reader(Reader):
    """Reads a lone sample, whose complete has only the tokens that no chunk had."""

    _count = 0

    def read(self, data: bytes) -> Update | None:
        response = parse(pb.GenerateResponse, data)
        kind, finish = response.WhichOneof("response"), None
        if kind == "chunk":
            ids = _token_of(response.chunk)
        elif kind == "complete":
            ids = response.complete.output_ids[:]
            finish = self._finish(response.complete.finish_reason, ids)
        elif kind == "error":
            raise status.from_http_status(response.error.http_status_code, response.error.message)
        else:
            return None
        if ids and min(ids) < 0:
            raise ProtocolError(f"the server sent the token id {min(ids)}")
        self._count += len(ids)
        prompt_tokens = len(self._prompt_ids)  # The server leaves its own count 0.
        return Update(0, [] if self._drops_output else ids, [], prompt_tokens, 0, None, finish)

    def _finish(self, reason: int, ids: list[int]) -> Finish:
        """The server says STOP at the token limit too, and never what matched."""
        request, limit = self._request, self._request.max_new_tokens
        if reason == pb.GenerateComplete.ABORT:
            return Finish("abort")
        is_at_limit = limit is not None and self._count + len(ids) >= limit
        if is_at_limit or reason == pb.GenerateComplete.LENGTH:
            return Finish("length")
        is_stop_token = ids and ids[-1] in request.stop_token_ids and not request.ignore_eos
        return Finish("stop", ids[-1] if is_stop_token else None)


def _token_of(chunk: pb.GenerateStreamChunk) -> list[int]:
    """A chunk counts the tokens of its step, but holds only the last of them."""
    if chunk.completion_tokens > 1:
        raise ProtocolError(f"the server sent 1 of a step's {chunk.completion_tokens} tokens")
    return [chunk.token_id] if chunk.token_id or chunk.completion_tokens else []


class Rc0Codec(SglangCodec):
    _reader = _Rc0Reader

    def _generate_request(self, request: Request, prompt_ids: Sequence[int]) -> Message:
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=pb.TokenizedInput(input_ids=prompt_ids),
            sampling_params=sampling_params(pb, without_zeros(request)),
            logprob_start_len=-1,
            lora_id=request.lora_id or "",
        )

    def leftovers(self, request: Request) -> Sequence[Rpc[bool]]:
        """The server streams every call, and its Abort needs a call's exact id."""
        first = super().leftovers(dataclasses.replace(request, n=1, stream=True))
        ids = (self.dialect.id_of_copy(request.request_id, index) for index in range(1, request.n))
        return [*first, *map(self.abort, ids)]
