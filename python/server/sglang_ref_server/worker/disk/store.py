"""The pages on disk, with those that are still on their way there."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from ...cancellation import stop_if_cancelled
from ...engine.request import Request
from ...engine.runner import Capacity
from .. import limits
from .folder import PageFolder
from .page_file import PageName

_log = logging.getLogger(__name__)


class PageStore:
    """The engine's `PageSink`, and the blocking work on its folder.

    The engine's thread adds pending pages, one thread writes them, and others read. Each change to
    the shared state is one atomic operation. A failure of the disk is a miss, or a page not saved.
    """

    def __init__(self, folder: PageFolder, capacity: Capacity) -> None:
        self._folder, self._page_size = folder, capacity.page_size
        self.page_bytes = capacity.page_size * capacity.token_bytes
        # Each epoch's pages are named by its weights. Only the latest epoch is kept here.
        self.origins: dict[int, bytes] = {}
        self._pending: dict[PageName, bytes] = {}
        self._is_failing = False

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def room(self, epoch: int) -> int:
        most = max(limits.DISK_PENDING_BYTES // self.page_bytes, 1)
        return most - len(self._pending) if epoch in self.origins else 0

    def put(self, epoch: int, digests: Sequence[bytes], data: bytes) -> None:
        origin, size = self.origins[epoch], self.page_bytes
        for place, digest in enumerate(digests):
            self._pending[PageName(origin, digest)] = data[place * size : (place + 1) * size]

    def write_pending(self) -> None:
        for name in list(self._pending):
            with self._tolerating():
                self._folder.write(name, self._pending[name])
                self._is_failing = False
            del self._pending[name]

    def clear(self) -> None:
        self._pending.clear()
        self._folder.clear()

    def find(self, origin: bytes, request: Request) -> tuple[list[PageName], list[bool]]:
        """Name the pages that the request could reuse, and tell which of them are here."""
        names, digest, size = [], b"", self._page_size
        for start in range(0, request.reusable_prompt - size + 1, size):
            stop_if_cancelled()
            key = request.conditioning.page_key(start, request.prompt[start : start + size])
            names.append(PageName(origin, digest := key.digest(digest)))
        # A page stays pending until it has its file, so this order cannot miss one.
        found = [name in self._pending for name in names]
        with self._tolerating():
            found = [any(pair) for pair in zip(found, self._folder.touch(names), strict=True)]
        return names, found

    def read(self, names: Sequence[PageName]) -> bytearray:
        """Return the KV of these pages, up to the first that cannot be had.

        The later ones are read too, since a damaged file is replaced only once a read has found it.
        """
        data, has_gap = bytearray(), False
        with self._tolerating():
            for name in names:
                if (kv := self._pending.get(name) or self._folder.read(name)) is None:
                    has_gap = True
                elif not has_gap:
                    data += kv
        return data

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError) as error:
            if not self._is_failing:
                _log.warning(
                    "the cache in %s fails, so it is passed by: %r", self._folder.path, error
                )
            self._is_failing = True
