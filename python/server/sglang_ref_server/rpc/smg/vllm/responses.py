"""Replies as GenerateResponse messages."""

from collections.abc import Sequence

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....checkpoint.metadata import ModelMetadata
from ....engine.events import Token
from ....worker.generation.framing import Reply
from ..shared.reply_fields import fill, fill_finish


def encode(reply: Reply, metadata: ModelMetadata, params: pb.SamplingParams) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    if reply.output is None:
        fill(response.chunk, reply, _own_token_first)
        response.chunk.token_ids.extend([token.token_id for token in reply.tokens])
        if not reply.tokens:
            response.chunk.ClearField("output_logprobs")
        return response
    complete = response.complete
    fill(complete, reply, _own_token_first)
    fill_finish(complete, reply)
    if not reply.tokens:
        complete.ClearField("output_logprobs")
    # The main EOS is named only where it acts as one of the request's stop tokens.
    matched = complete.matched_token_id
    is_stop_token = params.ignore_eos and matched in params.stop_token_ids
    if (
        complete.HasField("matched_token_id")
        and matched in metadata.eos_token_ids[:1]
        and not is_stop_token
    ):
        complete.ClearField("matched_token_id")
    return response


def _own_token_first(token: Token) -> tuple[Sequence[int], Sequence[float]]:
    assert token.logprob is not None
    row = {token.token_id: token.logprob} | dict(
        zip(token.top_ids, token.top_logprobs, strict=True)
    )
    return list(row)[: len(token.top_ids)], list(row.values())[: len(token.top_ids)]
