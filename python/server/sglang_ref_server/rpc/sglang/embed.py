"""The Embed RPC."""

import contextlib
import dataclasses
from functools import partial

from grpc import StatusCode

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...deployment import Deployment
from ...engine.conditioning import Conditioning
from ...engine.request import Request
from .. import checks, limits, slow_work
from ..errors import CallError, invalid
from ..worker import Order, Worker
from .images import decode_images


async def embed(
    worker: Worker, deployment: Deployment, message: pb.EmbedRequest
) -> pb.EmbedResponse:
    async with contextlib.aclosing(worker.run(_decode(message, deployment))) as updates:
        (update,) = [update async for update in updates]
    if not update.vectors:
        raise CallError(StatusCode.ABORTED, "the request was aborted")
    (vector,) = update.vectors
    length, size = len(update.request.prompt), len(vector)
    nested = pb.EmbedComplete(
        embedding=vector,
        embedding_dim=size,
        prompt_tokens=length,
        cached_tokens=update.cached_tokens,
    )
    return pb.EmbedResponse(
        request_id=message.request_id,
        complete=nested,
        embedding=vector,
        embedding_dim=size,
        prompt_tokens=length,
    )


def _decode(message: pb.EmbedRequest, deployment: Deployment) -> Order:
    features = deployment.features
    if features.generates:
        raise invalid("Embed", "the loaded model generates; start it with --is-embedding to pool")
    checks.rank("data_parallel_rank", message.data_parallel_rank)
    request_id = checks.request_id("request_id", message.request_id)
    request = Request(request_id=request_id, prompt=(), generates=False)
    if message.is_cross_encoder and features.tokenize_pair is None:
        raise invalid("is_cross_encoder", "the loaded model has no head that scores a pair")
    if message.texts:
        _check_texts(message)
        decode_images(message.mm_inputs, request, deployment)  # No such model takes any.
        return Order(request, partial(_tokenize, message, request, deployment), message.log_metrics)

    prompt = checks.prompt("tokenized.input_ids", message.tokenized.input_ids, deployment)
    segments = message.token_type_ids
    if segments and len(segments) != len(prompt):
        raise invalid("token_type_ids", f"has {len(segments)} entries for {len(prompt)} tokens")
    for segment in set(segments):
        checks.integer("token_type_ids", segment, 0, features.segment_count - 1)
    request = _with_input(request, prompt, tuple(segments))
    return Order(
        request, decode_images(message.mm_inputs, request, deployment), message.log_metrics
    )


def _check_texts(message: pb.EmbedRequest) -> None:
    if not message.is_cross_encoder:
        raise invalid("texts", "needs is_cross_encoder")
    if len(message.texts) != 2:
        raise invalid("texts", f"must be a pair, got {len(message.texts)}")
    checks.count("texts", sum(map(len, message.texts)), limits.PAIR_CHARS, "characters")


async def _tokenize(message: pb.EmbedRequest, request: Request, deployment: Deployment) -> Request:
    tokenize = deployment.features.tokenize_pair
    assert tokenize is not None
    ids, segments = await slow_work.run(slow_work.MODEL, partial(tokenize, *message.texts))
    return _with_input(request, checks.prompt("texts", ids, deployment), segments)


def _with_input(request: Request, prompt: tuple[int, ...], segments: tuple[int, ...]) -> Request:
    return dataclasses.replace(request, prompt=prompt, conditioning=Conditioning(segments=segments))
