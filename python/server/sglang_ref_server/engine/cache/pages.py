"""Who owns each KV page: samples, the prefix cache, or nobody."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..conditioning import Conditioning, PageKey
from .radix import Node, RadixTree

# It returns the key of the page from a start to an end position.
KeyReader = Callable[[int, int], PageKey]


@dataclass(slots=True)
class PageTable:
    """The pages that hold one sample's KV, in the order of its tokens."""

    page_ids: list[int] = field(default_factory=list)
    computed: int = 0  # This many tokens have their KV in the pages.
    published: int = 0  # This many leading pages are in the prefix tree.
    node: Node | None = None  # This is the node of the last published page.
    epoch: int | None = None  # The table was started under the weights of this epoch.
    steady_until: int = 0  # Before this position, its sample is steady and has room for a token.
    # The rest is for `RecurrentPages`.
    state_slot: int | None = None
    stops: tuple[int, ...] = ()  # A snapshot is wanted at the last page's end up to each of these.
    passing: int | None = None  # The output's latest snapshot is at this page.
    # This is replaced whenever `page_ids` changes other than by growing. See Span.pages_edition.
    edition: object = field(default_factory=object)


class KvPages:
    """Hands out KV pages, and shares them between samples by counting each page's users.

    Every page is in exactly one state: used by some table, evictable (cached, with no user), or
    free. `check` asserts that. Only the engine's thread touches this class.
    """

    def __init__(self, page_count: int, page_size: int, *, cache_prefixes: bool) -> None:
        self.page_size = page_size
        self._page_count = page_count
        self._cache_prefixes = cache_prefixes
        self.epoch = 0
        self.tree = RadixTree()
        self._users: dict[int, int] = {}
        # The oldest page comes first. A table releases its last page first, so the oldest is always
        # a leaf of the tree.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []
        # Pages from here on were never used. They go last, so their memory stays untouched.
        self._untouched = 0

    @property
    def used_pages(self) -> int:
        return len(self._users)

    def cached_length(self, keys: KeyReader, limit: int) -> int:
        return sum(self.page_size for _ in self.matches(keys, limit))

    def attach_prefix(self, table: PageTable, keys: KeyReader, limit: int) -> None:
        """Start an empty table with the cached pages that match its first `limit` tokens."""
        table.epoch = self.epoch
        for node in self.matches(keys, limit):
            self._acquire(node.page_id)
            table.page_ids.append(node.page_id)
            table.node = node
            table.published += 1
            table.computed += self.page_size

    def next_page(self, table: PageTable, keys: KeyReader, limit: int) -> Hashable | None:
        """Identify the next page that this table would add to the cache, if it has one."""
        key = self._next_key(table, keys, limit)
        return (table.node, key) if key else None

    def room_end(self, table: PageTable) -> int:
        """Say up to where a reserved table can grow with no more of `reserve` or `claim_slot`."""
        return (table.computed // self.page_size + 1) * self.page_size

    def reserve(self, table: PageTable, length: int, copies: list[tuple[int, int]]) -> bool:
        """Make the table writable up to `length` tokens, or change nothing and return False."""
        page_ids = table.page_ids
        writing = table.computed // self.page_size
        shared = writing < len(page_ids) and self._users[page_ids[writing]] > 1
        missing = max(-(-length // self.page_size) - len(page_ids), 0)
        if missing + shared > self._page_count - len(self._users):
            return False
        if shared:
            source, page_ids[writing] = page_ids[writing], self._allocate()
            copies.append((source, page_ids[writing]))
            self._release(source)
            table.edition = object()
        page_ids.extend(self._allocate() for _ in range(missing))
        return True

    def has_slot(self, table: PageTable) -> bool:
        """Whether `claim_slot` would succeed. KV has no state beside its pages."""
        return True

    def claim_slot(self, table: PageTable, copies: list[tuple[int, int]]) -> None:
        """Give the table a state slot that a step may write."""

    def cut(self, table: PageTable, count: int, length: int, conditioning: Conditioning) -> int:
        """Say how many of a prompt's next `count` tokens one span should have."""
        return count

    def snapshot(self, table: PageTable, *, is_output: bool) -> None:
        """Cache what the published pages lack for a sequence to go on from them."""

    def publish(self, table: PageTable, keys: KeyReader) -> None:
        """Add the table's newly filled pages to the cache."""
        while key := self._next_key(table, keys, table.computed):
            own = table.page_ids[table.published]
            node = self.tree.find(table.node, key) or self.tree.add(table.node, key, own)
            # Another sample cached the same page first, so this one shares it.
            if node.page_id != own:
                self._acquire(node.page_id)
                self._release(own)
                table.page_ids[table.published] = node.page_id
                table.edition = object()
            table.node = node
            table.published += 1

    def fork(self, table: PageTable, count: int) -> list[PageTable]:
        """Share the computed pages. `reserve` copies a partly filled one before a write."""
        page_ids = table.page_ids[: -(-table.computed // self.page_size)]
        forks = [
            PageTable(page_ids.copy(), table.computed, table.published, table.node, table.epoch)
            for _ in range(count)
        ]
        for page_id in page_ids:
            self._users[page_id] += count
        return forks

    def trim(self, table: PageTable) -> None:
        """Give back the pages that hold no computed token."""
        while (len(table.page_ids) - 1) * self.page_size >= table.computed:
            self._release(table.page_ids.pop())
            table.edition = object()

    def release(self, table: PageTable) -> None:
        while table.page_ids:
            self._release(table.page_ids.pop())
        table.computed = table.published = table.steady_until = 0
        table.node, table.edition = None, object()

    def release_forks(self, tables: Sequence[PageTable], shared_tokens: int) -> None:
        """Release tables that may share their first tokens' pages, and visit those pages once."""
        shared, sharers = tables[-1].page_ids[: shared_tokens // self.page_size], 0
        for table in tables[:-1]:
            if table.page_ids[: len(shared)] == shared:
                del table.page_ids[: len(shared)]
                sharers += 1
            self.release(table)
        for page_id in shared if sharers else ():
            self._users[page_id] -= sharers
        self.release(tables[-1])

    def begin_epoch(self) -> None:
        """Empty the cache after a change of weights. Older tables can no longer publish pages."""
        self.epoch += 1
        self.tree.clear()
        self._free += self._evictable
        self._evictable.clear()

    def flush(self) -> None:
        """Empty the cache. No page may be in use."""
        assert not self._users
        self.tree.clear()
        self._evictable.clear()
        self._free.clear()
        self._untouched = 0

    def check(self, tables: list[PageTable]) -> None:
        """Assert that these tables, the cache and the free list account for each page once."""
        users: dict[int, int] = {}
        for table in tables:
            for page_id in table.page_ids:
                users[page_id] = users.get(page_id, 0) + 1
        assert users == self._users
        assert sorted([*users, *self._evictable, *self._free]) == list(range(self._untouched))
        assert self._untouched <= self._page_count
        assert len(self.tree) == len(self._evictable) + sum(page in self.tree for page in users)

    def matches(self, keys: KeyReader, limit: int) -> Iterator[Node]:
        node = None
        for end in range(self.page_size, limit + 1, self.page_size):
            if (node := self.tree.find(node, keys(end - self.page_size, end))) is None:
                return
            yield node

    def _next_key(self, table: PageTable, keys: KeyReader, limit: int) -> PageKey | None:
        start = table.published * self.page_size
        end = start + self.page_size
        return keys(start, end) if end <= limit and self._may_publish(table) else None

    def _may_publish(self, table: PageTable) -> bool:
        return self._cache_prefixes and table.epoch == self.epoch

    def _allocate(self) -> int:
        if self._free:
            page_id = self._free.pop()
        elif self._untouched < self._page_count:
            page_id = self._untouched
            self._untouched += 1
        else:
            page_id = self._evict()
        self._users[page_id] = 1
        return page_id

    def _evict(self) -> int:
        page_id, _ = self._evictable.popitem(last=False)
        self.tree.remove_leaf(page_id)
        return page_id

    def _acquire(self, page_id: int) -> None:
        self._evictable.pop(page_id, None)
        self._users[page_id] = self._users.get(page_id, 0) + 1

    def _release(self, page_id: int) -> None:
        self._users[page_id] -= 1
        if self._users[page_id] == 0:
            del self._users[page_id]
            if page_id in self.tree:
                self._evictable[page_id] = None
            else:
                self._free.append(page_id)
