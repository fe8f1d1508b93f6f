"""Keeps a sample to the tokens that its request allows, and from the sequences that it bans."""

import math
from collections.abc import Sequence
from typing import Any

from ...engine.request import Processor
from .. import checks, limits
from ..errors import invalid
from .params import GenerateParams


def ban_processor(params: GenerateParams, vocab_size: int) -> Processor | None:
    """The processor only indexes its row, so it suits the arrays of every back end."""
    if not (params.allowed_token_ids or params.banned_sequences):
        return None
    field = params.field("allowed_token_ids")
    allowed = list(checks.token_ids(field, params.allowed_token_ids, vocab_size, vocab_size))
    last_tokens = _last_tokens(params, vocab_size)
    lengths = {len(start) for start in last_tokens}

    def process(logits: Any, output: Sequence[int]) -> None:
        if allowed:
            kept = logits[allowed]
            logits[:] = -math.inf
            logits[allowed] = kept
        for length in lengths:
            if banned := last_tokens.get(tuple(output[-length:]) if length else ()):
                logits[banned] = -math.inf

    return process


def _last_tokens(params: GenerateParams, vocab_size: int) -> dict[tuple[int, ...], list[int]]:
    """Map the start of each banned sequence to the tokens that would complete it."""
    field, most = params.field("banned_sequences"), limits.BANNED_TOKENS
    checks.count(field, len(params.banned_sequences), most)
    checks.count(field, sum(map(len, params.banned_sequences)), most, "tokens")
    last_tokens: dict[tuple[int, ...], list[int]] = {}
    for sequence in params.banned_sequences:
        if not (ids := checks.token_ids(field, sequence, vocab_size, most)):
            raise invalid(field, "must not hold an empty sequence")
        last_tokens.setdefault(ids[:-1], []).append(ids[-1])
    return last_tokens
