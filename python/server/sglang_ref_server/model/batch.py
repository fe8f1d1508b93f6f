"""One step's spans as tensors. Tokens of all spans lie end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..engine.runner import Span
from .page_tables import PageTables
from .transfer import send


@dataclass(frozen=True, slots=True)
class Batch:
    """The inputs of one forward pass. Its vectors are int32 views of `buffer`, in this order."""

    spans: Sequence[Span]
    page_size: int
    buffer: Tensor
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's KV goes, page_id * page_size + offset.
    first_rows: Tensor  # [spans + 1]: span i is rows first_rows[i] to first_rows[i + 1].
    lengths: Tensor  # [spans]: tokens in the sequence up to the span's end.
    page_table: Tensor  # Rows of a `PageTables`. They last until its next update.
    # If set, only these rows need their final hidden states. A graph serves any rows, so has none.
    read_rows: Sequence[int] | None = None


def build_batch(spans: Sequence[Span], page_size: int, tables: PageTables) -> Batch:
    """Bring `tables` up to date, and send the rest to their device in one copy."""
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
    parts = token_ids, positions, slots, first_rows, lengths
    joined = np.concatenate([np.array(part, np.int32) for part in parts])
    buffer = send(torch.from_numpy(joined), tables.table.device)
    vectors = buffer.split_with_sizes([len(part) for part in parts])
    return Batch(spans, page_size, buffer, *vectors, tables.update(spans))  # type: ignore[call-arg, arg-type]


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
