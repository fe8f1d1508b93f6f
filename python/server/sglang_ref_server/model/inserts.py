"""Puts images' and callers' own vectors in place of tokens' embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.runner import Span
from .transfer import send


def has_inserts(spans: Sequence[Span]) -> bool:
    return any(
        span.conditioning.inserts and any(span.conditioning.inserts_within(span.start, span.end))
        for span in spans
    )


def apply_inserts(embeddings: Tensor, spans: Sequence[Span]) -> None:
    """Overwrite the inserts' rows of `embeddings`, which has a row for each token of the spans."""
    first_row = 0
    for span in spans:
        for insert in span.conditioning.inserts_within(span.start, span.end):
            start, end = max(insert.start, span.start), min(insert.end, span.end)
            values = torch.frombuffer(insert.values, dtype=torch.float32)
            rows = values.view(insert.end - insert.start, -1)[start - insert.start :][: end - start]
            target = embeddings[first_row + start - span.start :][: end - start]
            target.copy_(send(rows, embeddings.device))
        first_row += len(span.token_ids)
