"""The routed experts of every token in the KV pool."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..backend import Routing
from ..engine.runner import Capacity, KvImport, Span

_ID = np.dtype("<i4")
_FIRST_BYTES = 1 << 30  # A larger table grows as it is used, since the system may refuse to map it.


class ExpertTable:
    """Has a row for each slot of the pool, on the engine's thread.

    A row goes wherever its token's KV goes: into a page's copy, to the disk, and to a decode peer.
    Outside the pool, each token's row follows its KV. A page takes memory only once it is used.
    """

    def __init__(self, routing: Routing, capacity: Capacity) -> None:
        self._page_size, self._kv_bytes = capacity.page_size, capacity.token_bytes
        self._sparse_layers = list(routing.sparse_layers)
        self.row_bytes = routing.layers * routing.top_k * _ID.itemsize
        self._page_count = capacity.page_count
        pages = min(self._page_count, _FIRST_BYTES // (self._page_size * self.row_bytes))
        # As in SGLang, the layers without experts keep their zeros.
        self._ids = np.zeros((pages, self._page_size, routing.layers, routing.top_k), _ID)

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self._reach(target)
            self._ids[target] = self._ids[source]

    def store(self, span: Span, chosen: NDArray[np.integer]) -> None:
        pages, offsets = self._slots(span.page_ids, range(span.start, span.end))
        self._ids[pages[:, None], offsets[:, None], self._sparse_layers] = chosen

    def read(self, page_ids: Sequence[int], positions: range) -> bytes:
        slots = self._slots(page_ids, positions)
        return self._ids[slots].tobytes()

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
        slots = self._slots(joined.page_ids, joined.positions)
        self._ids[slots] = ids
        return joined._replace(data=memoryview(kv))

    def _slots(
        self, page_ids: Sequence[int], positions: range
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        size = self._page_size
        places, offsets = np.divmod(np.arange(positions.start, positions.stop), size)
        first = positions.start // size
        reached = page_ids[first : -(-positions.stop // size)]
        self._reach(max(reached, default=0))
        return np.array(reached, np.intp)[places - first], offsets

    def _reach(self, page_id: int) -> None:
        if page_id >= len(old := self._ids):
            self._ids = np.zeros((min(2 * page_id + 1, self._page_count), *old.shape[1:]), _ID)
            self._ids[: len(old)] = old


def _matrix(data: bytes | memoryview, rows: int) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8).reshape(rows, len(data) // max(rows, 1))
