"""One step's spans as tensors. Tokens of all spans lie end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.runner import Span
from .page_tables import PageTables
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
    page_table: Tensor  # [spans, most pages], padded with pages that no span reads.
    # If set, only these rows need their final hidden states. A graph serves any rows, so has none.
    read_rows: Sequence[int] | None = None


def build_batch(
    spans: Sequence[Span],
    page_size: int,
    device: torch.device,
    table_width: int | None = None,
    tables: PageTables | None = None,
) -> Batch:
    """With `tables`, the page table is theirs, brought up to date, and is no part of `buffer`."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    first_rows = [0]
    lengths: list[int] = []
    for span in spans:
        place, page_ids = span.start, span.page_ids
        for token_id in span.token_ids:
            token_ids.append(token_id)
            positions.append(place)
            slots.append(page_ids[place // page_size] * page_size + place % page_size)
            place += 1
        first_rows.append(len(token_ids))
        lengths.append(place)
    parts = [
        np.array(each, np.int32) for each in (token_ids, positions, slots, first_rows, lengths)
    ]
    parts.append(np.empty(0, np.int32) if tables else _page_table(spans, table_width).ravel())
    buffer = send(torch.from_numpy(np.concatenate(parts)), device)
    *vectors, table = buffer.split_with_sizes([len(part) for part in parts])
    table = tables.update(spans) if tables else table.view(len(spans), -1)
    return Batch(spans, page_size, buffer, *vectors, table)  # type: ignore[call-arg, arg-type]


def rows_to_read(spans: Sequence[Span]) -> list[int] | None:
    """List the rows of picks and vectors, and each span's last. None stands for every row."""
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.token_ids)
        first = span.end - 1 if span.vectors_from is None else min(span.vectors_from, span.end - 1)
        positions = {*range(first, span.end), *(pick.position for pick in span.picks)}
        rows += [end - span.end + position for position in sorted(positions)]
    return rows if len(rows) < end else None


def _page_table(spans: Sequence[Span], width: int | None) -> NDArray[np.int32]:
    table = np.zeros((len(spans), width or max(len(span.page_ids) for span in spans)), np.int32)
    for row, span in enumerate(spans):
        table[row, : len(span.page_ids)] = span.page_ids
    return table
