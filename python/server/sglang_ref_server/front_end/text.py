"""Tokenizing and detokenizing as services of their own, beside the event loop."""

from collections.abc import Sequence

from ..cancellation import stop_if_cancelled
from ..worker import checks, executors, limits
from ..worker.deployment import Deployment
from ..worker.generation.prompts import need_decoder, need_tokenizer


async def tokenize(
    deployment: Deployment, field: str, texts: Sequence[str], *, add_special_tokens: bool
) -> list[list[int]]:
    need_tokenizer(field, deployment)
    checks.count(field, len(texts), limits.TOKENIZED_TEXTS)
    checks.count(field, length := sum(map(len, texts)), limits.TEXT_CHARS, "characters")
    encode = deployment.encode_text
    assert encode is not None
    return await executors.run(
        deployment.executors.for_text(length),
        lambda: [list(encode(text, add_special_tokens=add_special_tokens)) for text in texts],
    )


async def detokenize(
    deployment: Deployment,
    field: str,
    rows: Sequence[Sequence[int]],
    *,
    id_limit: int,
    skip_special_tokens: bool = True,
) -> list[str]:
    """An id below `id_limit` that the tokenizer lacks adds no text."""
    need_decoder(field, deployment)
    tokenizer = need_tokenizer(field, deployment)
    checks.count(field, length := sum(map(len, rows)), limits.DETOKENIZED_IDS)

    def decode(ids: Sequence[int]) -> str:
        stop_if_cancelled()
        for extreme in (min(ids, default=0), max(ids, default=0)):
            checks.integer(field, extreme, 0, id_limit - 1)
        return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    return await executors.run(
        deployment.executors.for_text(length), lambda: list(map(decode, rows))
    )
