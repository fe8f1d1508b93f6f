"""Everything beside token ids that a sequence's KV depends on, and so keeps cache entries apart."""

import hashlib
import json
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Adapter(Protocol):
    """A loaded LoRA adapter. Requests hold it, so unloading never disturbs one that runs."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """Of its content."""


@dataclass(frozen=True, slots=True)
class Insert:
    """Vectors that replace the embeddings of consecutive prompt tokens."""

    start: int
    end: int
    values: "array[float]"  # [end - start, hidden size]
    digest: str

    @classmethod
    def of(cls, start: int, end: int, values: "array[float]") -> "Insert":
        return cls(start, end, values, hashlib.sha256(values).hexdigest())


class PageKey(NamedTuple):
    """Two pages hold the same KV if their keys, and those of all pages before them, are equal."""

    tokens: tuple[int, ...]
    adapter: tuple[str, str] | None  # Name and digest.
    salt: str
    inserts: tuple[tuple[str, int], ...]  # Digest, and start counted from the page's.

    def digest(self, parent_digest: bytes) -> bytes:
        """SGLang's block hash, extended where there is more to a page than its tokens."""
        data = parent_digest + struct.pack(f"<{len(self.tokens)}I", *self.tokens)
        extras = json.dumps(self[1:]).encode() if any(self[1:]) else b""
        return hashlib.sha256(data + extras).digest()


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditioning:
    adapter: Adapter | None = None
    inserts: tuple[Insert, ...] = ()
    segments: tuple[int, ...] = ()  # Each token's text of a pair. Only encoders, which keep no KV.
    cache_salt: str = ""

    def inserts_within(self, start: int, end: int) -> Iterator[Insert]:
        return (insert for insert in self.inserts if insert.start < end and start < insert.end)

    def page_key(self, start: int, tokens: tuple[int, ...]) -> PageKey:
        adapter = None if self.adapter is None else (self.adapter.name, self.adapter.digest)
        found = self.inserts_within(start, start + len(tokens)) if self.inserts else ()
        inserts = tuple((insert.digest, insert.start - start) for insert in found)
        return PageKey(tokens, adapter, self.cache_salt, inserts)


PLAIN = Conditioning()
