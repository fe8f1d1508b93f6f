"""Hands copies of cached pages to a slower tier, which outlives the KV pool."""

import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Protocol

from ..conditioning import PageKey
from ..request import Request
from .pages import KvPages
from .radix import Node

_log = logging.getLogger(__name__)


class PageSink(Protocol):
    """The slower tier's intake. The engine's thread calls it, so it must not block."""

    def room(self, epoch: int) -> int:
        """Tell how many pages it takes now that were computed in this epoch of the weights."""

    def put(self, epoch: int, digests: Sequence[bytes], data: bytes) -> None:
        """Take pages whose KV lies in `data`, one after another."""


class Backlog:
    """Knows which cached pages the sink has not had yet, on the engine's thread.

    Such a page is copied when a command asks for it, or at the latest when it is evicted. The
    engine never waits for the sink: an evicted page for which that has no room is lost.
    """

    def __init__(
        self, kv: KvPages, read_pages: Callable[[Sequence[int]], bytes], sink: PageSink
    ) -> None:
        self._kv, self._read_pages, self._sink = kv, read_pages, sink
        self._unsaved = OrderedDict.fromkeys(kv.tree)
        self._evicted: list[Node] = []
        kv.tree.watcher = self

    def added(self, node: Node) -> None:
        self._unsaved[node] = None

    def removed(self, node: Node) -> None:
        if node in self._unsaved:
            del self._unsaved[node]
            self._evicted.append(node)

    def cleared(self) -> None:
        self._unsaved.clear()

    def before_step(self) -> None:
        # Leaves are evicted first, but a page is of no use without those before it.
        evicted, self._evicted = self._evicted[::-1], []
        self._save(evicted[: self._sink.room(self._kv.epoch)])

    def save(self, most_pages: int) -> int:
        """Hand over the oldest pages, and return how many are left."""
        count = min(most_pages, self._sink.room(self._kv.epoch))
        nodes = list(itertools.islice(self._unsaved, count))
        for node in nodes:
            del self._unsaved[node]
        self._save(nodes)
        return len(self._unsaved)

    def compare(self, request: Request, is_saved: Sequence[bool]) -> int:
        """Count the prompt's leading pages that are cached, and note those that the tier lacks."""

        def keys(start: int, end: int) -> PageKey:
            return request.conditioning.page_key(start, request.prompt[start:end])

        nodes = list(self._kv.matches(keys, len(is_saved) * self._kv.page_size))
        self._unsaved |= {
            node: None for node, saved in zip(nodes, is_saved, strict=False) if not saved
        }
        return len(nodes)

    def _save(self, nodes: Sequence[Node]) -> None:
        if not nodes:
            return
        try:
            data = self._read_pages([node.page_id for node in nodes])
        except Exception:  # No request needs the copy, so none may fail of it.
            _log.exception("cached pages could not be copied")
        else:
            self._sink.put(self._kv.epoch, [node.digest for node in nodes], data)
