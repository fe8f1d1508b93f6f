"""Splits a chat reply, as it grows, into reasoning, text and tool calls."""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sglang_scheduler.text._tokenizer import Tokenizer
from sglang_scheduler.types import ToolCall

_THINK, _THOUGHT = "<think>", "</think>"
# Hermes and Qwen open a call with the first of these, Mistral with the second, Llama with the last.
_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
_CLOSERS = ("</tool_call>", "]", ",", ";")
_TOOL_MARKERS = (*_OPENERS, _CLOSERS[0], "[ARGS]", "[CALL_ID]")

# A call's head is what lies between its opener and its JSON object. Mistral names the tool there.
_HEAD = re.compile(r"\s*\[?\s*(?:([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*)?(?=\{)")
_LONGEST_HEAD = 200
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"')
_CALL_KEYS = ("name", "type", "parameters", "arguments", "id")
_JSON_MARKS = re.compile(r'\\.|["{}]', re.DOTALL)
# A long call is parsed again only after growing by this share, which keeps the time linear.
_GROWTH = 1 / 64


def opens_thinking(prompt: str) -> bool:
    """Return whether a rendered chat ends by opening a thinking block for the reply."""
    return prompt.rstrip().endswith(_THINK)


def marker_ids(tokenizer: Tokenizer, *, has_tools: bool) -> frozenset[int]:
    """Return the special tokens that must stay in the text for a `ChatParser` to understand it."""
    markers = (_THINK, _THOUGHT, *(_TOOL_MARKERS if has_tools else ()))
    return frozenset(i for i in tokenizer.special_token_ids if tokenizer.token_text(i) in markers)


class ChatParser:
    """Parses one sample's reply as it grows. One thread uses it at a time.

    Text and reasoning that it has returned are never taken back, and what only looked like a tool
    call comes out as text. Each state is a method that consumes some of the buffer, and returns
    whether to go on without more input.
    """

    def __init__(self, tool_names: Collection[str], *, thinking: bool) -> None:
        """Pass `thinking` if the reply begins inside a thinking block."""
        self.calls: list[ToolCall] = []
        self._names = tool_names
        self._state: Callable[[], bool] = self._thinking if thinking else self._opening
        self._buffer = ""
        self._is_final = False
        self._lead = ""  # This led up to a call, and is text again if the call turns out false.
        self._is_tagged = False

    def push(self, text: str, *, final: bool) -> tuple[str, str, list[ToolCall]]:
        """Return the new text, the new reasoning, and each call that has grown."""
        self._buffer += text
        self._is_final = final
        self._text = self._reasoning = ""
        self._grown: dict[int, ToolCall] = {}
        while self._state():
            pass
        return self._text, self._reasoning, list(self._grown.values())

    def _opening(self) -> bool:
        start = self._buffer.lstrip()
        if start.startswith(_THINK):
            self._buffer = start.removeprefix(_THINK)
            return self._go(self._thinking)
        return not self._could_become(start, [_THINK]) and self._go(self._answer)

    def _thinking(self) -> bool:
        self._reasoning += self._take_before([_THOUGHT])
        if not self._buffer.startswith(_THOUGHT):
            return False
        self._buffer = self._buffer.removeprefix(_THOUGHT)
        return self._go(self._after_thinking)

    def _after_thinking(self) -> bool:
        self._buffer = self._buffer.lstrip()
        return bool(self._buffer) and self._go(self._answer)

    def _answer(self) -> bool:
        """Llama's calls, and forced ones, are bare JSON where the answer begins."""
        start = self._buffer.lstrip().removeprefix("[").lstrip()
        if self._names and not (start or self._is_final):
            return False
        self._is_tagged = False
        return self._go(self._head if self._names and start.startswith("{") else self._prose)

    def _prose(self) -> bool:
        openers = _OPENERS if self._names else ()
        self._text += self._take_before(openers)
        opener = next(filter(self._buffer.startswith, openers), None)
        if opener is None:
            return False
        self._lead, self._is_tagged = self._take(len(opener)), True
        return self._go(self._head)

    def _head(self) -> bool:
        if (head := _HEAD.match(self._buffer)) is None:
            is_hopeless = "{" in self._buffer or len(self._buffer) > _LONGEST_HEAD
            return (is_hopeless or self._is_final) and self._give_back(0)
        self._lead += self._take(head.end())
        self._name: str | None = head[1]
        self._scanned = self._depth = self._parsed_length = 0
        self._in_string = False
        self._id = os.urandom(5).hex()[:9]  # Mistral's templates insist on nine characters.
        self._latest: ToolCall | None = None
        return self._go(self._call)

    def _call(self) -> bool:
        if end := self._end_of_object():
            call = self._read(self._buffer[:end], whole=True)
            if call is None:
                return self._give_back(end)
            self.calls.append(call)
            self._grown[call.index], self._lead, self._buffer = call, "", self._buffer[end:]
            return self._go(self._after_call)
        key = None if self._is_tagged else _FIRST_KEY.match(self._buffer)
        if self._is_final or (key and key[1] not in _CALL_KEYS):
            return self._give_back(len(self._buffer))
        if len(self._buffer) >= self._parsed_length * (1 + _GROWTH):
            self._parsed_length = len(self._buffer)
            if (call := self._read(self._buffer, whole=False)) and call != self._latest:
                self._grown[call.index] = self._latest = call
        return False

    def _after_call(self) -> bool:
        start = self._buffer.lstrip()
        if closer := next(filter(start.startswith, _CLOSERS), None):
            self._buffer = start.removeprefix(closer)
            return True
        if self._could_become(start, _CLOSERS):
            return False
        self._buffer = start
        return self._go(self._answer)

    def _end_of_object(self) -> int:
        for mark in _JSON_MARKS.finditer(self._buffer, self._scanned):
            self._scanned = mark.end()
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (mark[0] == "{") - (mark[0] == "}")
                if self._depth == 0:
                    return mark.end()
        self._scanned = max(self._scanned, len(self._buffer) - 1)  # The last may be a backslash.
        return 0

    def _read(self, text: str, *, whole: bool) -> ToolCall | None:
        import jiter

        value: Any
        try:
            if whole:
                value = json.loads(text, strict=False)
            else:
                value = jiter.from_json(text.encode(), partial_mode="trailing-strings")
        except (ValueError, RecursionError):
            return None
        if self._name is not None:
            value = {"name": self._name, "arguments": value}
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters"))
        if whole and arguments is None and (self._is_tagged or len(value) == 1):
            arguments = {}
        if whole and isinstance(arguments, str):  # Some models quote them, as OpenAI's API does.
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                return None
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return None
        # Within tags it is a call even to a tool that does not exist, and the caller should know.
        if name not in self._names and not (whole and self._is_tagged):
            return None
        return ToolCall(name=name, arguments=arguments, index=len(self.calls), id=self._id)

    def _give_back(self, length: int) -> bool:
        self._text += self._lead + self._take(length)
        self._lead = ""
        return self._go(self._prose)

    def _take_before(self, markers: Sequence[str]) -> str:
        """Take everything before the first marker, or before an ending that could become one."""
        buffer = self._buffer
        found = [at for marker in markers if (at := buffer.find(marker)) >= 0]
        tail = range(max(len(buffer) - max(map(len, markers), default=0), 0), len(buffer))
        partial = (
            at for at in tail if buffer[at] in "<[" and self._could_become(buffer[at:], markers)
        )
        return self._take(min(found) if found else next(partial, len(buffer)))

    def _could_become(self, text: str, markers: Sequence[str]) -> bool:
        return not self._is_final and any(marker.startswith(text) for marker in markers)

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True
