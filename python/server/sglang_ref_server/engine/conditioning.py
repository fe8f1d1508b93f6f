"""What a sequence's KV depends on beside its token ids. It keeps cache entries apart."""

import hashlib
import itertools
import json
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, Protocol

_START, _END = attrgetter("start"), attrgetter("end")


class Adapter(Protocol):
    """A loaded LoRA adapter. A request keeps its own reference, so unloading cannot disturb it."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """A hash of the adapter's weights."""


class Grid(NamedTuple):
    """How an image's tokens lie in it. They come row by row."""

    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class Insert:
    """Vectors that replace the embeddings of consecutive prompt tokens."""

    start: int
    end: int
    # Each token has a row: its embedding, and then whatever else the model's layers take for it.
    values: "array[float]"
    digest: str
    is_image: bool
    grid: Grid | None = None  # This is set if the model places an image's tokens in two dimensions.
    is_whole: bool = False  # Its tokens see each other both ways, so one span must have them all.

    @classmethod
    def of(
        cls,
        start: int,
        end: int,
        values: "array[float]",
        *,
        is_image: bool,
        grid: Grid | None = None,
        is_whole: bool = False,
    ) -> "Insert":
        digest = hashlib.sha256(values).hexdigest()
        if grid:  # Equal vectors in another grid get other positions.
            digest += f":{grid.rows}x{grid.columns}"
        if is_whole:  # Equal vectors that see only backwards get other KV.
            digest += ":whole"
        return cls(start, end, values, digest, is_image, grid, is_whole)


class PageKey(NamedTuple):
    """Two pages hold the same KV if their keys, and those of all pages before them, are equal."""

    tokens: tuple[int, ...]
    adapter: tuple[str, str] | None  # These are the adapter's name and digest.
    salt: str
    # Each insert has its digest, and its start relative to the page. The digest is of all of it, so
    # it covers what the page's tokens saw of a whole insert's later ones.
    inserts: tuple[tuple[str, int], ...]

    def digest(self, parent_digest: bytes) -> bytes:
        """Compute SGLang's block hash, extended where there is more to a page than its tokens."""
        data = parent_digest + struct.pack(f"<{len(self.tokens)}I", *self.tokens)
        extras = json.dumps(self[1:]).encode() if any(self[1:]) else b""
        return hashlib.sha256(data + extras).digest()


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditioning:
    """The inputs of one request, other than its tokens, that change what the model computes."""

    adapter: Adapter | None = None
    inserts: tuple[Insert, ...] = ()  # They are in order, and do not overlap.
    # Segments say which text of a pair each token is from. Page keys leave them out, because only
    # encoders read them, and those keep no KV.
    segments: tuple[int, ...] = ()
    cache_salt: str = ""
    # Entry i is the number of positions that the first i inserts save.
    _saved: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        saved = (
            each.end - each.start - max(each.grid) if each.grid else 0 for each in self.inserts
        )
        object.__setattr__(self, "_saved", tuple(itertools.accumulate(saved, initial=0)))

    @property
    def image_tokens(self) -> int:
        return sum(insert.end - insert.start for insert in self.inserts if insert.is_image)

    def inserts_within(self, start: int, end: int) -> Iterator[Insert]:
        first = bisect_right(self.inserts, start, key=_END)
        return iter(self.inserts[first : bisect_left(self.inserts, end, key=_START)])

    def position(self, index: int) -> int:
        """Return the position of a token of text, or of an image's first token.

        An image with a grid takes only as many positions as its longer side has tokens.
        """
        return index - self._saved[bisect_right(self.inserts, index, key=_END)]

    def last_cut(self, index: int, step: int = 1) -> int:
        """Return the last multiple of `step`, up to this index, that splits no whole insert."""
        index -= index % step
        while whole := self._split_by(index):
            index = whole.start - whole.start % step
        return index

    def chunk_end(self, start: int, end: int) -> int:
        """Move a chunk's end out of a whole insert: back, unless that would leave no token."""
        if not (whole := self._split_by(end)):
            return end
        return whole.start if whole.start > start else whole.end

    def _split_by(self, index: int) -> Insert | None:
        return next((each for each in self.inserts_within(index, index) if each.is_whole), None)

    def page_key(self, start: int, tokens: tuple[int, ...]) -> PageKey:
        adapter = None if self.adapter is None else (self.adapter.name, self.adapter.digest)
        found = self.inserts_within(start, start + len(tokens)) if self.inserts else ()
        inserts = tuple((insert.digest, insert.start - start) for insert in found)
        return PageKey(tokens, adapter, self.cache_salt, inserts)


PLAIN = Conditioning()
