"""Cuts JSON into its items without reading all of it, and parses one."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from sglang_scheduler._checks import shown
from sglang_scheduler.cli._input import PADDING
from sglang_scheduler.cli._prompts.not_text import checked

_CHUNK = 1 << 16
_LONGEST_WORD = 16  # A cut word, such as -Infinity or an escape, fails this close to the cut.
_NOT_PADDING = re.compile(f"[^{PADDING}]")
_SKIPPER = json.JSONDecoder(parse_int=len)  # It only finds an item's end, so no number is too long.


def parse(text: str) -> Any:
    try:
        return json.loads(checked(text), object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def parse_line(line: str) -> dict[str, Any]:
    try:
        value = parse(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not one JSON object on one line ({error.msg}: column {error.colno} of "
            f"{shown(line)})"
        ) from error
    if not isinstance(value, dict):
        raise ValueError('each line must be one JSON object, such as {"prompt": "Hello"}')
    return value


def parse_item(text: str, prompt_field: str) -> dict[str, Any]:
    value = parse(text)
    if not isinstance(value, dict | str):
        raise ValueError(f"each item must be an object or a prompt's text, got {shown(value)}")
    return value if isinstance(value, dict) else {prompt_field: value}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, each in pairs:
        if key in value:
            raise ValueError(f"it has the key {shown(key)} twice")
        value[key] = each
    return value


def items(stream: IO[str]) -> Iterator[str]:
    """Yield the text of each item of an array, or of each object in a series as jq prints it."""
    window = _Window(stream)
    while first := window.peek():
        if first == "{":
            yield window.take_value()
            continue
        window.take("[", "an array or an object")
        while window.peek() != "]":
            yield window.take_value()
            if window.peek() != "]":
                window.take(",", "',' or ']'")
        window.take("]", "']'")


class _Window:
    """The part of a stream that holds the item being read. It grows only to fit that item."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text, self._at = "", 0
        self._lines_before = 0

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it. It is "" at the end."""
        while not (found := _NOT_PADDING.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str, expected: str) -> None:
        if (found := self.peek()) != character:
            what = repr(found) if found else "the file's end"
            raise self._broken(f"expected {expected}, but found {what}", self._at)
        self._at += 1

    def take_value(self) -> str:
        while True:
            try:
                end = _SKIPPER.raw_decode(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                may_be_cut = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    raise self._broken(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise self._broken("it is nested too deeply", self._at) from None
            else:
                if not (self._is_near_end(end) and self._read_more()):  # A number may go on.
                    start, self._at = self._at, end
                    return self._text[start:end]

    def _is_near_end(self, position: int) -> bool:
        return position + _LONGEST_WORD > len(self._text)

    def _read_more(self) -> bool:
        # Doubling keeps the time for a long item in proportion to its length.
        more = self._stream.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str, position: int) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        near = self._text[max(position - 20, 0) : position + 20]
        return ValueError(f"the prompts file is not valid JSON: {cause} (line {line}: {near!r})")
