"""The page table of a batch, kept on the device from one step to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.runner import Span
from .transfer import select_rows, upload

# Up to this size, a table that grows one way keeps its room in the other.
_MOST_SPARE_ENTRIES = 1 << 22


class PageTables:
    """Keeps row i of `table` equal to the pages of span i, and sends the device only the changes.

    So a step costs the host no more for a long context. Columns past a span's pages keep older
    pages. Only the engine's thread touches the table.
    """

    def __init__(self, device: torch.device, shape: tuple[int, int] | None = None) -> None:
        """With a `shape`, [most spans, most pages], the table never moves. Otherwise it grows."""
        self.table = torch.zeros(shape or (0, 0), dtype=torch.int32, device=device)
        self._grows = shape is None
        self._held: dict[object, tuple[int, int]] = {}  # Each edition has its row and page count.

    def update(self, spans: Sequence[Span]) -> Tensor:
        """Return the spans' rows of the table."""
        most_pages = max(len(span.page_ids) for span in spans)
        if self._grows:
            self._make_room(len(spans), most_pages)
        table, width = self.table, self.table.shape[1]
        before, self._held = self._held, {}  # If this fails midway, no row counts as known.
        held, sources = {}, []
        places: list[int] = []
        page_ids: list[int] = []
        for row, span in enumerate(spans):
            source, known = before.get(span.pages_edition) or (row, 0)
            count = min(len(span.page_ids), width)
            if known < count:
                places += range(row * width + known, row * width + count)
                page_ids += span.page_ids[known:count]
            held[span.pages_edition] = row, count
            sources.append(source)
        if sources != list(range(len(spans))):  # Samples have joined or left.
            used = table[:, :most_pages]
            used[: len(spans)] = select_rows(used, sources)
        if places:
            changes = upload([places, page_ids], torch.int64, table.device)
            table.view(-1).index_copy_(0, changes[0], changes[1].int())
        held.pop(None, None)
        self._held = held
        return table[: len(spans)]

    def _make_room(self, spans: int, pages: int) -> None:
        rows, width = self.table.shape
        if spans > rows or pages > width:
            needed = 1 << spans.bit_length(), 1 << pages.bit_length()
            rows, width = max(rows, needed[0]), max(width, needed[1])
            shape = (rows, width) if rows * width <= _MOST_SPARE_ENTRIES else needed
            self.table, self._held = self.table.new_zeros(shape), {}
