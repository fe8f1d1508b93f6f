"""Finds where a call's body ends, and makes tool calls of it."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from sglang_scheduler.text._replies.arguments import typed
from sglang_scheduler.text._replies.contents import Content
from sglang_scheduler.text._replies.fields import Field
from sglang_scheduler.types import ToolCall

_MARKER = re.compile(r"<|\[[A-Z_]+\]")
_IN_QUOTES = {quote: re.compile(rf"\\.|{quote}", re.DOTALL) for quote in "'\""}


class Brackets:
    """Follows one body's brackets and strings as it grows. One thread uses it at a time."""

    def __init__(self, content: Content, start: int) -> None:
        self._at = start
        self._depth = 0
        self._quotes = content.quotes
        self._marks, self._longest = _marks(content)
        self._closing: str | None = None  # This ends the string that is open.
        self._inside = self._marks

    def end(self, text: str, *, is_whole: bool) -> int | None:
        """Return where the brackets balance, or where a marker shows that they never will."""
        while found := self._inside.search(text, self._at):
            mark, start = found[0], found.start()
            if self._closing is not None:
                if mark == self._closing:
                    self._closing, self._inside = None, self._marks
            elif mark in self._quotes:
                self._closing = self._quotes[mark]
                self._inside = re.compile(re.escape(self._closing))
            elif not is_whole and self._may_become_quote(text[start : start + self._longest]):
                self._at = start
                return None
            elif mark in _IN_QUOTES:
                self._closing, self._inside = mark, _IN_QUOTES[mark]
            elif mark == "<":
                return start
            else:
                self._depth += 1 if mark in "[{" else -1
                if self._depth == 0:
                    return found.end()
            self._at = found.end()
        self._at = max(self._at, len(text) - self._longest)  # A mark may have begun.
        return None

    def _may_become_quote(self, rest: str) -> bool:
        return any(quote.startswith(rest) for quote in self._quotes)


@functools.lru_cache(maxsize=256)
def _marks(content: Content) -> tuple[re.Pattern[str], int]:
    single = r'[\[\]{}<"]' if content.is_plain_json else r"""[\[\]{}<"']"""
    longest = max(map(len, [*content.quotes, *content.quotes.values()]), default=1)
    return re.compile("|".join([*map(re.escape, content.quotes), single])), longest


class CallReader:
    """Makes the calls of one sample, and keeps their ids. One thread uses it at a time."""

    def __init__(self, tools: Mapping[str, Mapping[str, Any]], id_prefix: str = "") -> None:
        """`tools` has the schema of each tool's parameters."""
        self._tools, self._id_prefix = tools, id_prefix
        self._ids: list[str] = []

    def read(
        self, field: Field, opening: str, value: Any, index: int, *, is_whole: bool
    ) -> list[ToolCall]:
        """Return the calls that a field's value holds, or none unless it holds only calls."""
        # After a marker it is a call even to a tool that does not exist: the caller should know.
        is_sure = is_whole and _MARKER.search(opening) is not None
        calls: list[ToolCall] = []
        for each in value if isinstance(value, list) else [value]:
            match each:
                case {"function": dict(function)}:
                    own_id = each.get("id")
                case dict(function):
                    own_id = None
                case _:
                    return []
            name = function.get("name")
            arguments = _arguments(function, is_sure) if is_whole else _given(function)
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                return []
            if name not in self._tools and not is_sure:
                return []
            if not field.content.deciding_group:
                quoted = field.content.kind in ("json", "python-call-list")
                arguments = typed(arguments, self._tools.get(name, {}), quoted=quoted)
            at = index + len(calls)
            call_id = own_id if isinstance(own_id, str) and own_id else self._id(at)
            calls.append(ToolCall(name=name, arguments=arguments, index=at, id=call_id))
        return calls

    def _id(self, index: int) -> str:
        while len(self._ids) <= index:
            digits = 24 if self._id_prefix else 9  # Mistral's templates want nine characters.
            self._ids.append(self._id_prefix + os.urandom(12).hex()[:digits])
        return self._ids[index]


def _given(function: dict[str, Any]) -> Any:
    return function.get("arguments", function.get("parameters"))


def _arguments(function: dict[str, Any], is_sure: bool) -> Any:
    arguments = _given(function)
    if arguments is None and (is_sure or len(function) == 1):
        return {}
    if isinstance(arguments, str):  # Some models quote them, as OpenAI's API does.
        try:
            return json.loads(arguments)
        except (ValueError, RecursionError):
            return None
    return arguments
