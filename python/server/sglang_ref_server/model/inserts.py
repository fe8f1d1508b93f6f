"""Puts images' and callers' own vectors in place of tokens' embeddings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..engine.conditioning import Insert
from ..engine.runner import Span
from .transfer import send


def has_inserts(spans: Sequence[Span]) -> bool:
    return any(
        span.conditioning.inserts and any(span.conditioning.inserts_within(span.start, span.end))
        for span in spans
    )


def overlaps(spans: Sequence[Span]) -> Iterator[tuple[Insert, slice, slice]]:
    """Yield each insert in the spans, the part of it that they cover, and where that part goes.

    The last is counted over the tokens of all spans together.
    """
    first_row = 0
    for span in spans:
        for insert in span.conditioning.inserts_within(span.start, span.end):
            start, end = max(insert.start, span.start), min(insert.end, span.end)
            shift = first_row - span.start
            part = slice(start - insert.start, end - insert.start)
            yield insert, part, slice(start + shift, end + shift)
        first_row += len(span.token_ids)


def rows_of(insert: Insert) -> Tensor:
    return torch.frombuffer(insert.values, dtype=torch.float32).view(insert.end - insert.start, -1)


def apply_inserts(embeddings: Tensor, spans: Sequence[Span]) -> None:
    """Overwrite the inserts' rows of `embeddings`, which has a row for each token of the spans."""
    for insert, part, target in overlaps(spans):
        rows = rows_of(insert)[part, : embeddings.shape[1]]
        embeddings[target].copy_(send(rows, embeddings.device))
