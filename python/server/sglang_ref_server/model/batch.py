"""One step's spans as tensors. Tokens of all spans lie end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..engine.runner import Span
from .transfer import send


@dataclass(frozen=True, slots=True)
class Batch:
    """The inputs of one forward pass. Its tensors are int32 views of `buffer`, in this order."""

    spans: Sequence[Span]
    page_size: int
    buffer: Tensor
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's KV goes, page_id * page_size + offset.
    first_rows: Tensor  # [spans + 1]: span i is rows first_rows[i] to first_rows[i + 1].
    lengths: Tensor  # [spans]: tokens in the sequence up to the span's end.
    page_table: Tensor  # [spans, most pages], padded with page 0.


def build_batch(
    spans: Sequence[Span], page_size: int, device: torch.device, table_width: int | None = None
) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    first_rows = [0]
    table_width = table_width or max(len(span.page_ids) for span in spans)
    page_table = np.zeros((len(spans), table_width), np.int32)
    for row, span in enumerate(spans):
        places, page_ids = range(span.start, span.end), span.page_ids
        token_ids += span.token_ids
        positions += places
        slots += [page_ids[place // page_size] * page_size + place % page_size for place in places]
        first_rows.append(len(token_ids))
        page_table[row, : len(page_ids)] = page_ids
    lists = (token_ids, positions, slots, first_rows, [span.end for span in spans])
    parts = [*(np.array(values, np.int32) for values in lists), page_table.ravel()]
    buffer = send(torch.from_numpy(np.concatenate(parts)), device)
    *vectors, table = buffer.split_with_sizes([len(part) for part in parts])
    return Batch(spans, page_size, buffer, *vectors, table.view(page_table.shape))  # type: ignore[call-arg]
