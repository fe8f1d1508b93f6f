"""Checks that a prompt, and what a request does with text, suit the loaded model."""

from collections.abc import Sequence
from functools import partial

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from .. import checks, executors, limits
from ..deployment import Deployment
from ..errors import Infeasible, backend_errors, invalid
from .params import Semantics


def check_prompt(
    field: str, ids: Sequence[int], semantics: Semantics, deployment: Deployment
) -> tuple[int, ...]:
    check_length(field, len(ids), limit := semantics.longest_prompt(deployment))
    return checks.token_ids(field, ids, deployment.metadata.vocab_size, limit)


def check_length(field: str, length: int, limit: int) -> None:
    if not length:
        raise invalid(field, "the prompt is empty")
    if length > limit:  # The clients read both numbers from this text.
        problem = f"the prompt has {length} tokens, but the limit is {limit}"
        raise invalid(field, problem, Infeasible)


def check_text(field: str, text: str, deployment: Deployment) -> None:
    need_tokenizer(field, deployment)
    checks.count(field, len(text), limits.TEXT_CHARS, "characters")


async def tokenize(field: str, text: str, deployment: Deployment) -> Sequence[int]:
    """The text must have passed `check_text`."""
    encode, pool = deployment.encode_text, deployment.executors.for_text(len(text))
    assert encode is not None
    with backend_errors(field):
        return await executors.run(pool, partial(encode, text))


def need_tokenizer(field: str, deployment: Deployment) -> Tokenizer:
    if deployment.config.skip_tokenizer_init or deployment.tokenizer is None:
        raise invalid(field, "needs a tokenizer, but the server has --skip-tokenizer-init")
    return deployment.tokenizer


def need_decoder(field: str, deployment: Deployment) -> None:
    """A tokenizer may encode text and yet have a decoder that we cannot follow."""
    try:
        need_tokenizer(field, deployment).decoder()
    except TokenizerError as error:
        raise invalid(field, f"needs the output as text, but {error}") from None
