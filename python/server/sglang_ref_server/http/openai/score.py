"""/v1/score."""

import math
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...front_end import sglang
from ...front_end.scoring import ItemScore, checked_temperature, item_params, item_scores, softmax
from ...worker import checks, limits
from ...worker.context import Prompt
from ...worker.errors import invalid
from ...worker.generation.framing import StreamFormat
from ..call_info import call_info
from ..encoding import Encoded, encode
from ..fields import Fields, typed_list
from ..generate import batch
from ..route import Answer, Call, Json, Served
from .embeddings import inputs_of, pool_each
from .inputs import token_ids
from .refusals import journaled
from .requests import adapter_in_model, model_of, note_unknown
from .shapes import usage

_KNOWN = (
    *("query", "items", "item_first", "label_token_ids", "apply_softmax", "temperature"),
    *("return_token_logprobs", "model", "rid"),
)
_REFUSED = (
    *("embed_override_token_id", "query_embed_overrides", "item_embed_overrides"),
    *("return_pooled_hidden_states", "score_extraction_token"),
)


async def score(served: Served, call: Call) -> Answer:
    """A model that generates scores the labels' tokens, and a classifier its own labels."""
    body, deployment = call.body(), served.worker.deployment
    generates = deployment.capabilities.generates
    async with journaled(served, call, "Generate" if generates else "Embed"):
        body.refuse(*_REFUSED)
        note_unknown(served, body, _KNOWN, "/v1/score")
        temperature = checked_temperature(body.get("temperature", float, 1.0))
        normalises = body.get("apply_softmax", bool, False)
        shows_logprobs = body.get("return_token_logprobs", bool, False)
        prompts, adapter = _prompts(body), adapter_in_model(body, deployment)
        if generates:
            rid = body.get("rid", str, "")
            items = label_scores(served, call, prompts, _labels(body, len(prompts)), rid, adapter)
        elif shows_logprobs or adapter:
            field = "model" if adapter else "return_token_logprobs"
            raise invalid(field, "needs a model that generates")
        else:
            items = _class_scores(served, call, prompts)
    scores, logprobs, length = [], [], 0
    async for values, prompt_tokens in items:
        plain = map(math.exp, values) if generates else values
        scores.append(Encoded(encode(softmax(values, temperature) if normalises else list(plain))))
        if shows_logprobs:
            logprobs.append(Encoded(encode(list(values))))
        length += prompt_tokens
    answer = {
        "scores": scores,
        "pooled_hidden_states": None,
        "token_logprobs": logprobs if shows_logprobs else None,
        "model": model_of(body),
        "usage": usage(length),
        "object": "scoring",
    }
    return Json(encode(answer))


def label_scores(
    served: Served,
    call: Call,
    prompts: Sequence[Prompt],
    labels: Sequence[Sequence[int]],
    request_id: str = "",
    adapter: str = "",
) -> AsyncGenerator[ItemScore, None]:
    semantics = replace(sglang.semantics(served.worker.deployment.config), unique_ids=False)
    request_id = request_id or uuid.uuid4().hex
    streams = [
        served.worker.generate(
            call,
            call_info("Generate", request_id, call, prompt),
            partial(item_params, semantics, request_id, prompt, ids, adapter),
            StreamFormat(),
        )
        for prompt, ids in zip(prompts, labels, strict=True)
    ]
    return item_scores(streams)


async def _class_scores(
    served: Served, call: Call, prompts: Sequence[Prompt]
) -> AsyncGenerator[ItemScore, None]:
    if not prompts:
        return
    native: dict[str, Any] = {"rid": call.body().get("rid", str, None)}
    native["input_ids" if prompts[0].ids else "text"] = [each.ids or each.text for each in prompts]
    for each in await pool_each(served, call, inputs_of(served, native, "query, items"), prompts):
        yield ItemScore(each.vector, each.prompt_tokens)


def _prompts(body: Fields) -> list[Prompt]:
    query, items = body.values.get("query"), body.values.get("items")
    items = [items] if isinstance(items, str) else body.need("items", list)
    checks.count("items", len(items), limits.SAMPLES)
    batch.check_copies("query", query, len(items))
    order = -1 if body.get("item_first", bool, False) else 1
    if isinstance(query, list):
        ids = token_ids("query", query)
        pairs = ((ids, token_ids(f"items[{at}]", each))[::order] for at, each in enumerate(items))
        prompts = [Prompt(first + second) for first, second in pairs]
    else:
        text, texts = body.need("query", str), typed_list("items", items, str)
        prompts = [Prompt(text="".join((text, each)[::order])) for each in texts]
    if not all(each.ids or each.text for each in prompts):
        raise invalid("query, items", "the prompt is empty")
    return prompts


def _labels(body: Fields, count: int) -> list[list[int]]:
    """There is one list for all items, or one for each."""
    field, given = "label_token_ids", body.get("label_token_ids", list, None) or []
    if not (given and isinstance(given[0], list)):
        labels = [typed_list(field, given, int)] * max(count, 1)
    elif len(given) == count:
        labels = [typed_list(f"{field}[{at}]", each, int) for at, each in enumerate(given)]
    else:
        raise invalid(field, f"has {len(given)} entries for {count} items")
    if not all(labels):
        raise invalid(field, "must name at least one token for each item")
    return labels[:count]
