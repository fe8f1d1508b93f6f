"""Splits a chat reply, as it grows, into reasoning, text and tool calls."""

import re
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from sglang_scheduler.text._replies.calls import Brackets, CallReader
from sglang_scheduler.text._replies.fields import Field, Role
from sglang_scheduler.text._replies.reply_format import Delimiter, ReplyFormat, Watch
from sglang_scheduler.text._replies.scanner import UNDECIDED, Match, Scanner, TooSlowError
from sglang_scheduler.text._replies.stretch import Stretch
from sglang_scheduler.text._replies.table import default_format
from sglang_scheduler.types import ToolCall

# A call is read again only after growing by this share, which keeps the time linear.
_JSON_GROWTH, _GROWTH = 1 / 16, 1 / 8
# A call is read on at once only after a character that is likely to end it.
_CLOSING_BRACKET, _END_OF_MARKER = re.compile(r"[}\]]"), re.compile(r"[>\])`]")


class ChatParser:
    """Interprets a `ReplyFormat` for one sample. One thread uses it at a time.

    Text and reasoning that it has returned are never taken back, and what only looked like a tool
    call comes out as text. Each state is a method that reads on from `_at`, and returns whether to
    go on without more input.
    """

    def __init__(
        self,
        tools: Mapping[str, Mapping[str, Any]] | Collection[str],
        reply_format: ReplyFormat | None = None,
        *,
        thinking: bool = False,
        tail: str = "",
        keeps_spaces: bool = False,
        id_prefix: str = "",
    ) -> None:
        """Take the tools' names or schemas, and the end of the prompt that begins the reply.

        Pass `thinking` if the reply begins inside a thinking block, whatever the tail says. With
        `keeps_spaces`, the whitespace in and after a thought stays, as on SGLang's HTTP server.
        """
        self.calls: list[ToolCall] = []
        self.scanner = Scanner(tail)
        self._format = reply_format or default_format(has_tools=bool(tools))
        schemas = tools if isinstance(tools, Mapping) else {n: {} for n in tools}
        self._reader = CallReader(schemas, id_prefix)
        self._keeps_spaces = keeps_spaces
        self._new_stretch = partial(Stretch, may_strip=not keeps_spaces)
        self._at, self._opened_at = 0, -1
        self._shown = range(len(tail), sys.maxsize)  # The tail and the stop lie outside this.
        self._output: dict[Role, list[str]] = {role: [] for role in Role}
        self._seen: set[Role] = set()  # Each of these roles has had something.
        self._grown: dict[int, ToolCall] = {}
        self._field: Field | None = None
        self._stretch = self._new_stretch(self._format.implicit, follows_field=False, joins=False)
        self._state: Callable[[], bool] = self._outside
        self._idle: Watch | None = None  # All is read, and only these delimiters matter.
        self._unread: list[str] = []
        self._patience = 0  # This many more characters of a call may wait unread.
        self._call_ending = _END_OF_MARKER
        if tail:
            self._run()
            self.calls.clear()
        if thinking and not self.is_thinking and (field := self._format.thinking):
            self._open(field, Match(self._at))

    @property
    def is_thinking(self) -> bool:
        return self._stretch.role is Role.REASONING

    def push(self, text: str, *, final: bool, stop: str = "") -> tuple[str, str, list[ToolCall]]:
        """Return the new text, the new reasoning, and each call that has grown.

        `stop` is what was trimmed from the reply's end. It may close a call, but is never shown.
        """
        if not final:  # Most tokens take one of these two short cuts.
            if self._idle is not None and not self._idle.search(text):
                stretch = self._stretch
                if stretch.strips:
                    text = stretch.write(text)
                return (text, "", []) if stretch.role is Role.TEXT else ("", text, [])
            if len(text) < self._patience and not self._call_ending.search(text):
                self._patience -= len(text)
                self._unread.append(text)
                return "", "", []
        scanner, output = self.scanner, self._output
        scanner.extend("".join(self._unread) + text)
        self._unread.clear()
        self._grown = {}
        if final:
            self._shown = range(self._shown.start, len(scanner.text))
            scanner.extend(stop)
        self._run()
        if final:
            scanner.is_whole = True
            self._run()
            output[self._stretch.role].append(self._stretch.rest())
            if self._opened_at < 0 and self._format.implicit is None:
                output[Role.TEXT] += output[Role.MARKUP]
        text, reasoning = "".join(output[Role.TEXT]), "".join(output[Role.REASONING])
        output[Role.TEXT], output[Role.REASONING] = [], []
        return text, reasoning, list(self._grown.values())

    def _run(self) -> None:
        self._idle, self._patience = None, 0
        try:
            while self._state():
                pass
        except TooSlowError as error:
            warnings.warn(f"the rest of the reply is left as text: {error}", stacklevel=1)
            if self._field is not None and not self._field.streams:
                self._at = self._opened_at
            self._stretch.role, self._state = Role.TEXT, self._unparsed
            self._unparsed()

    def _unparsed(self) -> bool:
        self._show(len(self.scanner.text))
        return False

    def _outside(self) -> bool:
        if (found := self._next()) is None:
            return False
        delimiter, match = found
        if delimiter.opens is not None:
            self._open(delimiter.opens, match)
        else:  # The implicit field's closer is only dropped.
            stretch = self._stretch
            self._close(match.end, follows_field=stretch.is_blank and stretch.drops_lead)
        return True

    def _open(self, field: Field, match: Match) -> None:
        self._field, self._groups = field, self.scanner.groups(match)
        self._opened_at = self._at
        self._at = self.scanner.anchor = match.end
        self._body_start, self._body_read = match.end, 0
        self._latest: list[ToolCall] = []
        self._whole: list[ToolCall] = []
        self._idle = None
        if field.streams:
            self._stretch = self._new_stretch(
                field, follows_field=False, joins=field.role in self._seen
            )
        elif field.is_bracketed:
            self._brackets = Brackets(field.content, match.end)
        self._state = self._in_brackets if field.is_bracketed else self._inside

    def _inside(self) -> bool:
        field, scanner = self._field, self.scanner
        assert field is not None
        if (found := self._next()) is None:
            if field.streams:
                return False
            if scanner.is_whole:
                return self._finish(self._at, self._at, is_cut=field.closer is not None)
            return self._grow()
        delimiter, match = found
        if delimiter.rank:
            self._at = match.end
        elif field.streams:
            if field.role is Role.REASONING:
                self._seen.add(Role.MARKUP)  # Even an empty thought is the reply's only one.
            self._close(match.end, follows_field=not self._keeps_spaces)
        else:
            self._groups |= scanner.groups(match)
            self._finish(self._at, match.end)
        return True

    def _in_brackets(self) -> bool:
        text, is_whole = self.scanner.text, self.scanner.is_whole
        if (end := self._brackets.end(text, is_whole=is_whole)) is None:
            return self._finish(len(text), len(text), is_cut=True) if is_whole else self._grow()
        self._at = self._body_end = end
        self._state = self._after_brackets
        self._closer_began = False
        self._whole = self._read(end, is_whole=True)
        self._publish(self._whole)  # The closer may be long in coming.
        return True

    def _after_brackets(self) -> bool:
        """Take the closer if it is next. It may begin with whitespace, or follow it."""
        assert self._field is not None
        scanner, closer, end = self.scanner, self._field.closer, self._body_end
        match = scanner.match(closer, self._at) if closer else Match(end)
        if match is UNDECIDED:
            self._closer_began = True
            return False
        if match is not None:
            self._groups |= scanner.groups(match)
        elif scanner.text[self._at : self._at + 1].isspace():
            self._at += 1
            return True
        if scanner.is_whole and self._closer_began:  # The reply's end has cut it short.
            return self._finish(end, len(scanner.text))
        return self._finish(end, match.end if match else end)

    def _finish(self, body_end: int, end: int, *, is_cut: bool = False) -> bool:
        """End a field that could not be shown as it came. If it is malformed, it is text."""
        assert self._field is not None
        role = self._field.role
        calls, closer = self._whole, self._field.closer
        if role is Role.CALLS and not is_cut and (not calls or (closer and closer.groups)):
            calls = self._read(body_end, is_whole=True)
        value = None if role is Role.CALLS or is_cut else self._value(body_end, is_whole=True)
        if calls:
            self._publish(calls)
            self.calls += calls
        elif isinstance(value, str):
            self._output[role].append(self._field.join * (role in self._seen) + value)
        elif role is not Role.MARKUP:
            if self._stretch.role is not Role.TEXT:
                self._stretch = Stretch(None, follows_field=False, joins=False)
                self._stretch.role = Role.TEXT
            self._field, self._at, self._state = None, self._opened_at, self._outside
            self._show(end)
            return True
        if role is not Role.MARKUP:
            self._seen.add(role)
        self._close(end, follows_field=True)
        return True

    def _close(self, end: int, *, follows_field: bool) -> None:
        implicit = self._format.implicit
        joins = implicit is not None and implicit.role in self._seen
        self._stretch = self._new_stretch(implicit, follows_field=follows_field, joins=joins)
        self._field, self._state = None, self._outside
        self._at = self.scanner.anchor = end

    def _grow(self) -> bool:
        """Show the call that is being written, if it has grown enough."""
        assert self._field is not None
        end = len(self.scanner.text)
        size = end - self._body_start
        growth = 1 + (_JSON_GROWTH if self._field.content.is_plain_json else _GROWTH)
        if size >= self._body_read * growth and self._field.role is Role.CALLS:
            self._body_read = size
            self._publish(self._read(end, is_whole=False))
        self._call_ending = _CLOSING_BRACKET if self._field.is_bracketed else _END_OF_MARKER
        self._patience = int(self._body_read * growth) - size
        return False

    def _publish(self, calls: list[ToolCall]) -> None:
        if calls and calls != self._latest:
            self._grown |= {call.index: call for call in calls}
            self._latest = calls

    def _read(self, end: int, *, is_whole: bool) -> list[ToolCall]:
        assert self._field is not None
        opening = self.scanner.text[self._opened_at : self._body_start]
        value = self._value(end, is_whole=is_whole)
        return self._reader.read(self._field, opening, value, len(self.calls), is_whole=is_whole)

    def _value(self, end: int, *, is_whole: bool) -> Any:
        assert self._field is not None
        body = self.scanner.text[self._body_start : end]
        try:
            return self._field.value(body, self._groups, is_whole=is_whole)
        except ValueError:
            return None

    def _next(self) -> tuple[Delimiter, Match] | None:
        """Pass on text up to the next delimiter and return that, or None if none is there yet."""
        scanner = self.scanner
        size = len(scanner.text)
        while True:
            if self._at != scanner.anchor:
                found = self._watch().search(scanner.text, self._at)
                self._pass(found.start() if found else size)
                if found is None and not scanner.is_whole:
                    stretch = self._stretch
                    if self._streams() and not stretch.is_blank and stretch.role is not Role.MARKUP:
                        self._idle = self._watch()
                    return None
            best: tuple[Delimiter, Match] | None = None
            for each in self._watch().delimiters:
                match = scanner.match(each.pattern, self._at)
                if match is UNDECIDED:
                    return None
                if match is None or (match.end == self._at and not self._may_be_empty(each)):
                    continue
                if best is None or (each.rank, -match.end) < (best[0].rank, -best[1].end):
                    best = each, match
            if best is not None or self._at == size:
                return best
            self._pass(self._at + 1)

    def _may_be_empty(self, delimiter: Delimiter) -> bool:
        """An empty match counts only where it cannot be found again and again."""
        if self._field is not None:
            return delimiter.rank == 0
        return delimiter.opens is not None and self._opened_at < self._at < len(self.scanner.text)

    def _watch(self) -> Watch:
        field, known = self._field, self._format
        if field is None:
            return known.later if self._seen else known.at_first
        is_blank_thought = field.streams and self.is_thinking and self._stretch.is_blank
        return (known.in_blank_thought if is_blank_thought else known.inside)[field]

    def _streams(self) -> bool:
        return self._field is None or self._field.streams

    def _pass(self, end: int) -> None:
        if self._streams():
            self._show(end)
        self._at = end

    def _show(self, end: int) -> None:
        start, self._at = self._at, end
        text, stretch, shown = self.scanner.text, self._stretch, self._shown
        if start < shown.start:
            stretch.skip(text[start : min(end, shown.start)])
        if piece := text[max(start, shown.start) : min(end, shown.stop)]:
            self._output[stretch.role].append(stretch.write(piece))
        if not stretch.is_blank and stretch.role is not Role.MARKUP:
            self._seen.add(stretch.role)
