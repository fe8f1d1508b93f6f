"""/v1/embeddings."""

import base64
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...worker import checks
from ...worker.context import Prompt
from ...worker.errors import invalid
from ...worker.generation.embedding import Embedding
from ...worker.generation.params import EmbedParams
from ..call_info import call_info
from ..encoding import Encoded, encode
from ..fields import Fields
from ..generate import batch, pooling
from ..route import Answer, Call, Json, Served
from .inputs import prompt_at, prompts_of
from .refusals import journaled
from .requests import adapter_in_model, note_unknown
from .shapes import usage

_KNOWN = ("input", "model", "encoding_format", "dimensions", "user", "rid")
_REFUSED = ("lora_path", "embed_overrides", "embed_override_token_id")


async def embeddings(served: Served, call: Call) -> Answer:
    body, deployment = call.body(), served.worker.deployment
    async with journaled(served, call, "Embed"):
        body.refuse(*_REFUSED)
        if adapter_in_model(body, deployment):
            raise invalid("model", "names an adapter, but only generation can use one")
        note_unknown(served, body, _KNOWN, "/v1/embeddings")
        form = body.get("encoding_format", str, "float")
        in_base64 = checks.one_of("encoding_format", form, ("float", "base64")) == "base64"
        size = pooling.checked_dimensions(body, deployment)
        prompts, native = prompts_of(body, "input")
        if any(each.text.isspace() for each in prompts):
            raise invalid("input", "must not be only whitespace")
        params = inputs_of(served, {**native, "rid": body.values.get("rid")}, "input")

    async def entry(place: int) -> tuple[Encoded, int]:
        prompt_of = partial(prompt_at, "input", place)
        info = call_info("Embed", params[place].request_id, call, prompts[place], prompt_of)
        embedding = await served.worker.embed(call, info, lambda: params[place])
        vector = pooling.shortened(embedding.vector, size)
        value = {"embedding": _base64(vector) if in_base64 else vector, "index": place}
        return Encoded(encode(value | {"object": "embedding"})), embedding.prompt_tokens

    entries = await pooling.all_at_once(entry, len(params))
    answer = {
        "data": [data for data, _ in entries],
        "model": deployment.config.model_name,
        "object": "list",
        "usage": usage(sum(length for _, length in entries)),
    }
    return Json(encode(answer))


def inputs_of(
    served: Served, native: Mapping[str, Any], field: str, *, are_pairs: bool = False
) -> list[EmbedParams]:
    """Return the parameters for a body of /encode. Their errors name `field`."""
    names = {"request_id": "rid", **dict.fromkeys(("prompt", "texts", "is_cross_encoder"), field)}
    prompts = batch.split(Fields(native), {"text": int(are_pairs), "input_ids": 1}).prompts
    params = (pooling.params_of(each, served, are_pairs=are_pairs) for each in prompts)
    return [replace(each, field_names=names) for each in params]


async def pool_each(
    served: Served, call: Call, params: Sequence[EmbedParams], prompts: Sequence[Prompt]
) -> list[Embedding]:
    async def one(place: int) -> Embedding:
        info = call_info("Embed", params[place].request_id, call, prompts[place])
        return await served.worker.embed(call, info, lambda: params[place])

    return await pooling.all_at_once(one, len(params))


def _base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
