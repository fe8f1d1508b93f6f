"""Replies as GenerateResponse messages."""

from collections.abc import Sequence

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....checkpoint.metadata import ModelMetadata
from ....engine.events import Token
from ....worker.generation.framing import Reply, StreamFormat
from ..shared.reply_fields import fill, fill_finish

STREAM = StreamFormat(ending="repeated", counts_so_far=False)


def encode(reply: Reply, metadata: ModelMetadata, ignore_eos: bool) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    if reply.output is None:
        fill(response.chunk, reply, _own_token_first)
        response.chunk.token_ids.extend([token.token_id for token in reply.tokens])
        return response
    complete, request = response.complete, reply.update.request
    fill(complete, reply, _own_token_first)
    fill_finish(complete, reply)
    main_eos = () if ignore_eos else metadata.eos_token_ids[:1]
    # A constraint ends with any of the EOS tokens.
    unnamed = metadata.eos_token_ids if request.constraint else main_eos
    if complete.HasField("matched_token_id") and complete.matched_token_id in unnamed:
        complete.ClearField("matched_token_id")
    return response


def _own_token_first(token: Token) -> tuple[Sequence[int], Sequence[float]]:
    assert token.logprob is not None
    row = {token.token_id: token.logprob} | dict(
        zip(token.top_ids, token.top_logprobs, strict=True)
    )
    return list(row)[: len(token.top_ids)], list(row.values())[: len(token.top_ids)]
