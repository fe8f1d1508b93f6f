"""The prefix tree: which page holds the KV of which tokens, one full page per node."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ..conditioning import PageKey
from ..events import CacheChange, Cleared, Removed, Stored


@dataclass(slots=True, eq=False)
class Node:
    """One cached page. Its digest covers its own key and those of all its ancestors."""

    page_id: int
    key: PageKey
    digest: bytes
    parent: "Node | None"
    children: "dict[PageKey, Node]" = field(default_factory=dict)

    @property
    def block_hash(self) -> int:
        return int.from_bytes(self.digest[:8], "big", signed=True)


class Watcher(Protocol):
    """Follows the tree's changes as they happen."""

    def added(self, node: Node) -> None: ...

    def removed(self, node: Node) -> None:
        """The node's page keeps its KV until `before_step` has returned."""

    def cleared(self) -> None: ...

    def before_step(self) -> None: ...


class RadixTree:
    """Finds cached pages by their keys, and logs each change for the feed of KV events.

    `KvPages` owns the tree, on the engine's thread. Only leaves are removed, so the whole prefix of
    a cached page is cached too. A parent of None stands for the root.
    """

    def __init__(self) -> None:
        self._top: dict[PageKey, Node] = {}
        self._by_page: dict[int, Node] = {}
        self._changes: list[CacheChange] = []
        self.watcher: Watcher | None = None

    def __contains__(self, page_id: int) -> bool:
        return page_id in self._by_page

    def __len__(self) -> int:
        return len(self._by_page)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._by_page.values())

    def unwatch(self) -> None:
        self.watcher = None

    def block_hashes(self) -> set[int]:
        return {node.block_hash for node in self._by_page.values()}

    def find(self, parent: Node | None, key: PageKey) -> Node | None:
        return self._children(parent).get(key)

    def add(self, parent: Node | None, key: PageKey, page_id: int) -> Node:
        node = Node(page_id, key, key.digest(parent.digest if parent else b""), parent)
        self._children(parent)[key] = self._by_page[page_id] = node
        self._changes.append(Stored(node.block_hash, parent.block_hash if parent else None, key))
        if self.watcher:
            self.watcher.added(node)
        return node

    def remove_leaf(self, page_id: int) -> None:
        node = self._by_page.pop(page_id)
        assert not node.children
        del self._children(node.parent)[node.key]
        self._changes.append(Removed(node.block_hash))
        if self.watcher:
            self.watcher.removed(node)

    def clear(self) -> None:
        self._top, self._by_page = {}, {}
        self._changes.append(Cleared())
        if self.watcher:
            self.watcher.cleared()

    def take_changes(self) -> list[CacheChange]:
        changes, self._changes = self._changes, []
        return changes

    def _children(self, parent: Node | None) -> dict[PageKey, Node]:
        return self._top if parent is None else parent.children
