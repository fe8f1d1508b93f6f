"""Scores: how likely some label tokens are after a query and each of several items."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from ..engine.events import Update
from ..worker.context import Prompt
from ..worker.errors import CallError, ErrorKind, invalid
from ..worker.generation.params import GenerateParams, Semantics
from .merging import Replies, merged

_FIELD_NAMES = {
    "request_id": "rid",
    "prompt": "query, items",
    "token_ids_logprob": "label_token_ids",
}


class ItemScore(NamedTuple):
    logprobs: Sequence[float]  # There is one for each label.
    prompt_tokens: int


def item_params(
    semantics: Semantics, request_id: str, prompt: Prompt, labels: Sequence[int], adapter: str = ""
) -> GenerateParams:
    """Each item is a request for no tokens. All have one id, so one abort ends them."""
    return GenerateParams(
        field_names=_FIELD_NAMES,
        semantics=semantics,
        request_id=request_id,
        prompt=prompt.ids or prompt.text,
        max_new_tokens=0,
        logprobs=True,
        token_ids_logprob=labels,
        adapter=adapter,
    )


async def item_scores(streams: Sequence[Replies]) -> AsyncGenerator[ItemScore, None]:
    """Wait for all the items, and then yield their scores in order."""
    updates: list[Update | None] = [None] * len(streams)
    async with contextlib.aclosing(merged(streams)) as arrivals:
        async for place, arrival in arrivals:
            if isinstance(arrival, Exception):
                raise arrival
            if arrival is not None:
                updates[place] = arrival.update
    for update in updates:
        if update is None or update.finish is None or update.finish.lookahead is None:
            raise CallError(ErrorKind.ABORTED, "the request was aborted")
        yield ItemScore(update.finish.lookahead.requested_logprobs, len(update.request.prompt))
        await asyncio.sleep(0)  # All the items together may have millions of scores.


def checked_temperature(temperature: float) -> float:
    if not 0 < temperature < math.inf:
        raise invalid("temperature", f"must be finite and above 0, got {temperature:g}")
    return temperature


def softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    best = max(logits)
    weights = [math.exp((each - best) / temperature) for each in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
