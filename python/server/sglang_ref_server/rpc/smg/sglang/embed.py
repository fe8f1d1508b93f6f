"""The Embed RPC."""

import dataclasses
from functools import partial

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.conditioning import Conditioning
from ....engine.events import Update
from ....engine.request import Request
from ....worker import checks, executors, limits
from ....worker.deployment import Deployment
from ....worker.errors import invalid
from ....worker.generation.pending import PendingRequest
from .images import decode_images


def encode_embed(update: Update) -> pb.EmbedResponse:
    (vector,) = update.vectors
    length, size = len(update.request.prompt), len(vector)
    nested = pb.EmbedComplete(
        embedding=vector,
        embedding_dim=size,
        prompt_tokens=length,
        cached_tokens=update.cached_tokens,
    )
    return pb.EmbedResponse(
        request_id=update.request.request_id,
        complete=nested,
        embedding=vector,
        embedding_dim=size,
        prompt_tokens=length,
    )


def decode_embed(message: pb.EmbedRequest, deployment: Deployment) -> PendingRequest:
    capabilities = deployment.capabilities
    checks.generates(deployment, wanted=False)
    checks.rank("data_parallel_rank", message.data_parallel_rank)
    request_id = checks.request_id("request_id", message.request_id)
    request = Request(request_id=request_id, prompt=(), generates=False)
    if message.is_cross_encoder and capabilities.tokenize_pair is None:
        raise invalid("is_cross_encoder", "the loaded model has no head that scores a pair")
    if message.texts:
        _check_texts(message)
        decode_images(message.mm_inputs, request, deployment)  # No such model takes any.
        return PendingRequest(
            request, partial(_tokenize, message, request, deployment), message.log_metrics
        )

    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    segments = message.token_type_ids
    if segments and len(segments) != len(prompt):
        raise invalid("token_type_ids", f"has {len(segments)} entries for {len(prompt)} tokens")
    for segment in set(segments):
        checks.integer("token_type_ids", segment, 0, capabilities.segment_count - 1)
    request = _with_input(request, prompt, tuple(segments))
    order = PendingRequest(request, log_timings=message.log_metrics)
    add_images = decode_images(message.mm_inputs, request, deployment)
    return order.then(add_images) if add_images else order


def _check_texts(message: pb.EmbedRequest) -> None:
    if not message.is_cross_encoder:
        raise invalid("texts", "needs is_cross_encoder")
    if len(message.texts) != 2:
        raise invalid("texts", f"must be a pair, got {len(message.texts)}")
    checks.count("texts", sum(map(len, message.texts)), limits.PAIR_CHARS, "characters")


async def _tokenize(message: pb.EmbedRequest, request: Request, deployment: Deployment) -> Request:
    tokenize = deployment.capabilities.tokenize_pair
    assert tokenize is not None
    ids, segments = await executors.run(executors.MODEL, partial(tokenize, *message.texts))
    return _with_input(request, checks.prompt("texts", ids, deployment), segments)


def _with_input(request: Request, prompt: tuple[int, ...], segments: tuple[int, ...]) -> Request:
    return dataclasses.replace(request, prompt=prompt, conditioning=Conditioning(segments=segments))
