"""OpenAiScore: how likely some label tokens are after a query and each of several items."""

import math
import uuid
from functools import partial

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end.merging import Replies
from ...front_end.scoring import checked_temperature, item_params, item_scores, softmax
from ...worker import checks, limits
from ...worker.context import Prompt
from ...worker.errors import invalid
from ...worker.generation.framing import StreamFormat
from ...worker.generation.params import GenerateParams
from ...worker.worker import Worker
from ..call_info import call_info
from ..caller import Caller
from .batch import value_of
from .dialects import Dialect
from .unserved import refuse

_REFUSED = (
    *("embed_override_token_id", "query_embed_overrides", "item_embed_overrides"),
    *("return_pooled_hidden_states", "score_extraction_token"),
)


async def score(
    worker: Worker, dialect: Dialect, message: pb.OpenAiScoreRequest, caller: Caller
) -> pb.OpenAiScoreResponse:
    count, request_id = _checked_count(message), message.rid or uuid.uuid4().hex
    stated = message.temperature if message.HasField("temperature") else 1.0
    temperature = checked_temperature(stated)

    def translate(index: int) -> GenerateParams:
        labels = value_of(message.label_token_ids, index).ids
        return item_params(dialect.semantics, request_id, _prompt_of(index, message), labels)

    def stream(index: int) -> Replies:
        info = call_info("Generate", request_id, message, caller, partial(_prompt_of, index))
        return worker.generate(caller, info, partial(translate, index), StreamFormat())

    caller.gets_versions = False
    reply = pb.OpenAiScoreResponse(model=message.model or "default", object="scoring")
    reply.scores.matrix.SetInParent()
    reply.usage.completion_tokens = reply.usage.reasoning_tokens = 0
    async for logprobs, length in item_scores([stream(index) for index in range(count)]):
        scores = (
            softmax(logprobs, temperature) if message.apply_softmax else map(math.exp, logprobs)
        )
        reply.scores.matrix.values.add(items=scores)
        if message.return_token_logprobs:
            reply.token_logprobs.add(items=logprobs)
        reply.usage.prompt_tokens += length
    reply.usage.total_tokens = reply.usage.prompt_tokens
    return reply


def _checked_count(message: pb.OpenAiScoreRequest) -> int:
    refuse(message, *_REFUSED)
    query, items, labels = message.query, message.items, message.label_token_ids
    kinds = query.WhichOneof("value"), items.WhichOneof("value")
    if kinds not in (("text", "text"), ("text", "texts"), ("token_ids", "token_ids")):
        raise invalid("query, items", "both must be set, as text or as token ids alike")
    count = 1 if items.HasField("text") else len(items.texts.items) + len(items.token_ids.items)
    checks.count("items", count, limits.SAMPLES)
    checks.count(
        "query", query.ByteSize() * count, limits.FIELD_BYTES, f"bytes in its {count} copies"
    )
    if labels.HasField("many") and (length := len(labels.many.items)) != count:
        raise invalid("label_token_ids", f"has {length} entries for {count} items")
    if not all(
        each.ids for each in (labels.many.items if labels.HasField("many") else [labels.one])
    ):
        raise invalid("label_token_ids", "must name at least one token for each item")
    return count


def _prompt_of(index: int, message: pb.OpenAiScoreRequest) -> Prompt:
    query, items, order = message.query, message.items, -1 if message.item_first else 1
    if items.HasField("token_ids"):
        first, second = (query.token_ids.ids, items.token_ids.items[index].ids)[::order]
        return Prompt(ids=(*first, *second))
    item = items.text if items.HasField("text") else items.texts.items[index]
    return Prompt(text="".join((query.text, item)[::order]))
