"""The prefix tree: which page holds the KV of which tokens, one full page per node."""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Node:
    page_id: int
    tokens: tuple[int, ...]
    parent: "Node | None"
    children: "dict[tuple[int, ...], Node]" = field(default_factory=dict)


class RadixTree:
    def __init__(self) -> None:
        self._top: dict[tuple[int, ...], Node] = {}
        self._by_page: dict[int, Node] = {}

    def __contains__(self, page_id: int) -> bool:
        return page_id in self._by_page

    def __len__(self) -> int:
        return len(self._by_page)

    def find(self, parent: Node | None, tokens: tuple[int, ...]) -> Node | None:
        return self._children(parent).get(tokens)

    def add(self, parent: Node | None, tokens: tuple[int, ...], page_id: int) -> Node:
        node = Node(page_id, tokens, parent)
        self._children(parent)[tokens] = self._by_page[page_id] = node
        return node

    def remove_leaf(self, page_id: int) -> None:
        node = self._by_page.pop(page_id)
        assert not node.children
        del self._children(node.parent)[node.tokens]

    def _children(self, parent: Node | None) -> dict[tuple[int, ...], Node]:
        return self._top if parent is None else parent.children
