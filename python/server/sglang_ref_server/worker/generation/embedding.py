"""From the parameters of an Embed call to an engine request, and from its update to a vector."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...engine.conditioning import Conditioning
from ...engine.events import Update
from ...engine.request import Request
from .. import checks, executors, limits
from ..deployment import Deployment
from ..errors import backend_errors, invalid
from .images import image_step
from .params import EmbedParams
from .pending import PendingRequest
from .prompts import check_prompt, check_text, tokenize


@dataclass(frozen=True, slots=True)
class Embedding:
    vector: "array[float]"
    prompt_tokens: int
    cached_tokens: int
    update: Update

    @classmethod
    def of(cls, update: Update) -> "Embedding":
        (vector,) = update.vectors
        return cls(vector, len(update.request.prompt), update.cached_tokens, update)


def prepare_embed(deployment: Deployment, params: EmbedParams) -> PendingRequest:
    capabilities, field = deployment.capabilities, params.field
    if capabilities.generates:
        raise invalid("Embed", "the loaded model generates; start it with --is-embedding to pool")
    checks.rank(field("data_parallel_rank"), params.data_parallel_rank)
    request_id = params.checked_id()
    if params.is_cross_encoder and capabilities.tokenize_pair is None:
        raise invalid(field("is_cross_encoder"), "the loaded model has no head that scores a pair")
    request = Request(request_id=request_id, prompt=(), generates=False)
    pending = PendingRequest(request, log_timings=params.log_timings)
    if params.texts:
        _check_texts(params)
        pending = pending.add_step(partial(_tokenize_pair, params, deployment))
    elif isinstance(params.prompt, str):
        check_text(field("prompt"), params.prompt, deployment)
        pending = pending.add_step(partial(_tokenize, params, params.prompt, deployment))
    else:
        pending = pending.map(partial(_with_token_ids, params, params.prompt, deployment))
    if params.images is not None:
        length = len(pending.request.prompt)
        step = image_step(params.images, field("prompt"), length, params.semantics, deployment)
        pending = pending.add_step(step)
    return pending


async def _tokenize(
    params: EmbedParams, text: str, deployment: Deployment, request: Request
) -> Request:
    ids = await tokenize(params.field("prompt"), text, deployment)
    return _with_token_ids(params, ids, deployment, request)


def _with_token_ids(
    params: EmbedParams, ids: Sequence[int], deployment: Deployment, request: Request
) -> Request:
    prompt = check_prompt(params.field("prompt"), ids, params.semantics, deployment)
    field, segments = params.field("token_type_ids"), params.token_type_ids
    if segments and len(segments) != len(prompt):
        raise invalid(field, f"has {len(segments)} entries for {len(prompt)} tokens")
    for segment in set(segments):
        checks.integer(field, segment, 0, deployment.capabilities.segment_count - 1)
    return replace(request, prompt=prompt, conditioning=Conditioning(segments=tuple(segments)))


def _check_texts(params: EmbedParams) -> None:
    field = params.field("texts")
    if not params.is_cross_encoder:
        raise invalid(field, f"needs {params.field('is_cross_encoder')}")
    if len(params.texts) != 2:
        raise invalid(field, f"must be a pair, got {len(params.texts)}")
    checks.count(field, sum(map(len, params.texts)), limits.PAIR_CHARS, "characters")


async def _tokenize_pair(params: EmbedParams, deployment: Deployment, request: Request) -> Request:
    encode = deployment.capabilities.tokenize_pair
    assert encode is not None
    pool = deployment.executors.for_text(sum(map(len, params.texts)))
    with backend_errors(params.field("texts")):
        ids, segments = await executors.run(pool, partial(encode, *params.texts))
    prompt = check_prompt(params.field("texts"), ids, params.semantics, deployment)
    return replace(request, prompt=prompt, conditioning=Conditioning(segments=segments))
