"""/encode and /classify. As in SGLang they are one route, and the model decides what it returns."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from ...front_end import sglang
from ...worker.deployment import Deployment
from ...worker.errors import CallError, invalid
from ...worker.generation.embedding import Embedding
from ...worker.generation.params import EmbedParams
from ..encoding import Encoded, encode
from ..fields import Fields
from ..route import Answer, Call, Json, Served
from . import batch
from .images import images_of
from .meta_info import pooled_meta_info

T = TypeVar("T")

_PER_PROMPT: batch.Depths = {"text": 0, "input_ids": 1, "image_data": 0}
_PAIRS = "is_cross_encoder_request"
_REFUSED = (
    *("input_embeds", "video_data", "audio_data", "lora_path", "lora_id", "embed_overrides"),
    *("embed_override_token_id", "positional_embed_overrides", "return_pooled_hidden_states"),
    *("multi_item_delimiter_indices", "token_indices_to_pool", "decision_layout"),
    "embedding_max_tokens",
)
# These fields are served only with the value that changes nothing.
_FIXED = {
    "encoding_format": "float",
    "embedding_truncate": "NONE",
    "embedding_add_special_tokens": True,
}
_KNOWN = frozenset(("rid", "dimensions", _PAIRS, *_PER_PROMPT, *_REFUSED, *_FIXED))
_FIELD_NAMES = {"request_id": "rid", "texts": "text", "is_cross_encoder": _PAIRS}
# SGLang gives the one score of these models as a number, and not as a list.
_SCALAR_SCORERS = {"BertForSequenceClassification", "XLMRobertaForSequenceClassification"}
_UNIT_TOLERANCE = 0.02  # A vector that was normalised in bfloat16 is this near to length 1.


async def pool(served: Served, call: Call) -> Answer:
    received_at, body, worker = time.monotonic(), call.body(), served.worker
    try:
        _check_fields(body, served)
        size = checked_dimensions(body, worker.deployment)
        are_pairs = body.get(_PAIRS, bool, False)
        prompts = batch.split(body, {**_PER_PROMPT, "text": int(are_pairs)})
        params = [params_of(each, served, are_pairs=are_pairs) for each in prompts.prompts]
    except CallError as error:  # It goes through the worker, to be journaled.
        await worker.embed(call, batch.refused_info("Embed", body, call), partial(_raise, error))
        raise

    async def reply(place: int) -> Encoded:
        info = batch.prompt_info("Embed", prompts, place, call)
        embedding = await worker.embed(call, info, lambda: params[place])
        meta = pooled_meta_info(embedding.update, worker, received_at)
        return Encoded(encode({"embedding": _value(embedding, size, served), "meta_info": meta}))

    replies = await all_at_once(reply, len(params))
    return Json(encode(replies if prompts.is_list else replies[0]))


def checked_dimensions(body: Fields, deployment: Deployment) -> int | None:
    if (size := body.get("dimensions", int, None)) is None:
        return None
    if (sizes := deployment.metadata.matryoshka_sizes) is None:
        raise invalid("dimensions", "the model's config does not say that it is a Matryoshka model")
    if sizes and size not in sizes:
        raise invalid("dimensions", f"must be one of {', '.join(map(str, sizes))}, got {size}")
    if not 1 <= size <= (most := deployment.capabilities.hidden_size):
        raise invalid("dimensions", f"must be from 1 to {most}, got {size}")
    return size


def shortened(vector: Sequence[float], size: int | None) -> list[float]:
    """Keep the first values. A vector of length 1 is brought to that length again."""
    kept = list(vector[:size])
    if len(kept) == len(vector) or abs(math.hypot(*vector) - 1) > _UNIT_TOLERANCE:
        return kept
    length = math.hypot(*kept) or 1.0
    return [value / length for value in kept]


def _raise(error: CallError) -> NoReturn:
    raise error


def _check_fields(body: Fields, served: Served) -> None:
    batch.refuse_unserved(body, _REFUSED)
    for name, value in _FIXED.items():
        if body.has(name) and body.values[name] != value:
            raise invalid(name, f"only {encode(value).decode()} is supported by this server")
    if body.has("text") == body.has("input_ids"):
        raise invalid("text, input_ids", "exactly one of them must hold the input")
    if any(value and name not in _KNOWN for name, value in body.values.items()):
        served.ignored.note("hints and unknown fields in the body of /encode or /classify")


def params_of(prompt: Fields, served: Served, *, are_pairs: bool) -> EmbedParams:
    semantics = sglang.semantics(served.worker.deployment.config)
    params = EmbedParams(
        field_names={**_FIELD_NAMES, "prompt": "text" if prompt.has("text") else "input_ids"},
        semantics=replace(semantics, prompt_margin=0),  # The engine pools a whole context.
        request_id=prompt.need("rid", str),
        is_cross_encoder=are_pairs,
        images=images_of(prompt),
    )
    if prompt.has("input_ids"):
        return replace(params, prompt=prompt.list_of("input_ids", int))
    if are_pairs and isinstance(prompt.values.get("text"), list):
        return replace(params, texts=prompt.list_of("text", str))
    return replace(params, prompt=prompt.need("text", str))


def _value(embedding: Embedding, size: int | None, served: Served) -> Any:
    values = shortened(embedding.vector, size)
    is_scorer = _SCALAR_SCORERS.intersection(served.worker.deployment.metadata.architectures)
    return values[0] if is_scorer and len(values) == 1 else values


async def all_at_once(work: Callable[[int], Awaitable[T]], count: int) -> list[T]:
    """Run the work for all places at once. The first error ends the others."""
    tasks: list[asyncio.Future[T]] = []
    try:
        for place in range(count):
            tasks.append(asyncio.ensure_future(work(place)))
            await asyncio.sleep(0)  # Other calls get a turn between the checks of two inputs.
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
