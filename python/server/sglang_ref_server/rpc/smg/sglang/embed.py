"""The messages of the Embed RPC."""

from dataclasses import replace

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.generation.embedding import Embedding
from ....worker.generation.params import EmbedParams, Semantics
from .images import decode_images


def decode_embed(message: pb.EmbedRequest, semantics: Semantics) -> EmbedParams:
    return EmbedParams(
        field_names={"prompt": "tokenized.input_ids"},
        semantics=replace(semantics, prompt_margin=0),  # The engine pools a whole context.
        request_id=message.request_id,
        prompt=message.tokenized.input_ids,
        token_type_ids=message.token_type_ids,
        is_cross_encoder=message.is_cross_encoder,
        texts=message.texts,
        images=decode_images(message.mm_inputs),
        data_parallel_rank=message.data_parallel_rank,
        log_timings=message.log_metrics,
    )


def encode_embed(request_id: str, embedding: Embedding) -> pb.EmbedResponse:
    """Older revisions nest the vector and newer ones do not, so the superset has it both ways."""
    vector, length = embedding.vector, embedding.prompt_tokens
    nested = pb.EmbedComplete(
        embedding=vector,
        embedding_dim=len(vector),
        prompt_tokens=length,
        cached_tokens=embedding.cached_tokens,
    )
    return pb.EmbedResponse(
        request_id=request_id,
        complete=nested,
        embedding=vector,
        embedding_dim=len(vector),
        prompt_tokens=length,
    )
