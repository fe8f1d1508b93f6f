"""The latest calls, and how each ended."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from .. import limits
from ..context import CallInfo, Operation, Prompt

Outcome = Literal["finished", "aborted", "cancelled", "deadline", "fault", "error"]


def prompt_text(prompt: Prompt, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None or not 0 < len(prompt.ids) <= limits.JOURNAL_CALL_BYTES:
        return prompt.text
    try:
        return tokenizer.decode(prompt.ids, skip_special_tokens=False)
    except TokenizerError:  # The journal still has the ids, and rules on text are refused.
        return prompt.text


def _read_nothing(_: bytes) -> tuple[Prompt, str]:
    return Prompt(), ""


@dataclass(slots=True, eq=False)
class Entry:
    """One call in the journal. Its outcome is None while it runs."""

    number: int
    operation: Operation
    request_id: str
    data: bytes  # This is empty if the request was too large to keep.
    read: Callable[[bytes], tuple[Prompt, str]]
    headers: Mapping[str, str]
    rule: int | None
    size: int
    outcome: Outcome | None = None
    is_stalled: bool = False
    message: str = ""
    output_tokens: int = 0


class Journal:
    """Keeps the latest entries within its limits, and counts all. It belongs to the event loop.

    `changed` is set and replaced at every change, so a reader waits on the one that it finds.
    """

    def __init__(self) -> None:
        self._entries: deque[Entry] = deque()
        self._arrived = self._ended = self._stalled = self._bytes = 0
        self.changed = asyncio.Event()

    def snapshot(self) -> list[Entry]:
        return list(map(copy.copy, self._entries))

    def add(self, info: CallInfo, headers: Mapping[str, str], rule: int | None) -> Entry:
        self._arrived += 1
        request_id = info.request_id[: limits.NAME_CHARS]
        data, read, size = info.data, info.read, len(info.data) + info.read_bytes
        if size > limits.JOURNAL_CALL_BYTES:
            data, read, size = b"", _read_nothing, 0
        size += sum(len(key) + len(value) for key, value in headers.items())
        entry = Entry(self._arrived, info.operation, request_id, data, read, headers, rule, size)
        self._entries.append(entry)
        self._bytes += entry.size
        while len(self._entries) > limits.JOURNAL_CALLS or self._bytes > limits.JOURNAL_BYTES:
            self._bytes -= self._entries.popleft().size
        self._announce()
        return entry

    def stall(self, entry: Entry, is_stalled: bool) -> None:
        self._stalled += is_stalled - entry.is_stalled
        entry.is_stalled = is_stalled
        self._announce()

    def end(self, entry: Entry, outcome: Outcome, message: str = "") -> None:
        """The first outcome stands."""
        if entry.outcome is None:
            entry.outcome, entry.message = outcome, message
            self._ended += 1
            self._announce()

    def has(self, arrived: int, ended: int, stalled: int) -> bool:
        return self._arrived >= arrived and self._ended >= ended and self._stalled >= stalled

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
