"""The routed experts of every token in the KV pool."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..backend import Routing
from ..engine.runner import Capacity, KvImport, Span

_ID = np.dtype("<i4")


class ExpertTable:
    """Has a row for each slot of the pool, on the engine's thread.

    A row goes wherever its token's KV goes: into a page's copy, to the disk, and to a decode peer.
    Outside the pool, each token's row follows its KV. A page takes memory only once it is used.
    """

    def __init__(self, routing: Routing, capacity: Capacity) -> None:
        self._page_size, self._kv_bytes = capacity.page_size, capacity.token_bytes
        self._sparse_layers = list(routing.sparse_layers)
        # As in SGLang, the layers without experts keep their zeros.
        self._ids = np.zeros(
            (capacity.page_count, self._page_size, routing.layers, routing.top_k), _ID
        )
        self.row_bytes = routing.layers * routing.top_k * _ID.itemsize

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self._ids[target] = self._ids[source]

    def store(self, span: Span, chosen: NDArray[np.integer]) -> None:
        pages, offsets = self._slots(span.page_ids, range(span.start, span.end))
        self._ids[pages[:, None], offsets[:, None], self._sparse_layers] = chosen

    def read(self, page_ids: Sequence[int], positions: range) -> bytes:
        return self._ids[self._slots(page_ids, positions)].tobytes()

    def join(self, kv: bytes, page_ids: Sequence[int], tokens: int) -> bytes:
        """Put the rows of a sequence's first tokens behind their KV."""
        rows = self.read(page_ids, range(tokens))
        parts = _matrix(kv, tokens), _matrix(rows, tokens)
        return np.concatenate(parts, axis=1).tobytes()

    def split(self, joined: KvImport) -> KvImport:
        """Store the rows that came with some KV, and return the KV alone."""
        data = _matrix(joined.data, len(joined.positions))
        kv, rows = data[:, : self._kv_bytes].tobytes(), data[:, self._kv_bytes :].tobytes()
        ids = np.frombuffer(rows, _ID).reshape(-1, *self._ids.shape[2:])
        self._ids[self._slots(joined.page_ids, joined.positions)] = ids
        return joined._replace(data=memoryview(kv))

    def _slots(
        self, page_ids: Sequence[int], positions: range
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        size = self._page_size
        places, offsets = np.divmod(np.arange(positions.start, positions.stop), size)
        first = positions.start // size
        reached = np.array(page_ids[first : -(-positions.stop // size)], np.intp)
        return reached[places - first], offsets


def _matrix(data: bytes | memoryview, rows: int) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8).reshape(rows, len(data) // max(rows, 1))
