"""The latest calls, and how each ended."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sglang_scheduler.text import Tokenizer

from .. import limits

Outcome = Literal["finished", "aborted", "cancelled", "deadline", "fault", "error"]


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call's message, of any protocol, before it is checked."""

    rpc: Literal["Generate", "Embed"]
    message: Any

    @property
    def request_id(self) -> str:
        request_id: str = self.message.request_id
        return request_id

    @property
    def prompt_ids(self) -> Sequence[int]:
        ids: Sequence[int] = self.message.tokenized.input_ids
        return ids

    def prompt(self, tokenizer: Tokenizer | None) -> str:
        ids = self.prompt_ids
        if tokenizer is None or not 0 < len(ids) <= limits.JOURNAL_CALL_BYTES:
            return getattr(self.message, "text", "")
        return tokenizer.decode(ids, skip_special_tokens=False)


@dataclass(slots=True, eq=False)
class Entry:
    number: int
    rpc: Literal["Generate", "Embed"]
    request_id: str
    kind: Any  # The message's class,
    data: bytes  # and its bytes, unless they are too many.
    metadata: Mapping[str, str]
    rule: int | None
    outcome: Outcome | None = None
    is_stalled: bool = False
    message: str = ""
    output_tokens: int = 0

    @property
    def size(self) -> int:
        return len(self.data) + sum(len(key) + len(value) for key, value in self.metadata.items())


class Journal:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque()
        self.arrived = self.ended = self.stalled = self._bytes = 0
        self.changed = asyncio.Event()

    def add(
        self, arrival: CallInfo, data: bytes, metadata: Mapping[str, str], rule: int | None
    ) -> Entry:
        self.arrived += 1
        message, request_id = arrival.message, arrival.request_id[: limits.NAME_CHARS]
        data = data if len(data) <= limits.JOURNAL_CALL_BYTES else b""
        entry = Entry(self.arrived, arrival.rpc, request_id, type(message), data, metadata, rule)
        self.entries.append(entry)
        self._bytes += entry.size
        while len(self.entries) > limits.JOURNAL_CALLS or self._bytes > limits.JOURNAL_BYTES:
            self._bytes -= self.entries.popleft().size
        self._announce()
        return entry

    def stall(self, entry: Entry, is_stalled: bool) -> None:
        self.stalled += is_stalled - entry.is_stalled
        entry.is_stalled = is_stalled
        self._announce()

    def end(self, entry: Entry, outcome: Outcome, message: str = "") -> None:
        """The first outcome stands."""
        if entry.outcome is None:
            entry.outcome, entry.message = outcome, message
            self.ended += 1
            self._announce()

    def has(self, arrived: int, ended: int, stalled: int) -> bool:
        return self.arrived >= arrived and self.ended >= ended and self.stalled >= stalled

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
