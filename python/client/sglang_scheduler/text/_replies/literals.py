"""Reads values as models write them: JSON, Python's literals, and dialects of either."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

_DEEPEST = 100
_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[A-Za-z_]\w*(?:[-.]\w+)*")
_BARE_KEY = re.compile(r"[^\s:,{}\[\]]+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_QUOTED = {q: re.compile(rf"[^{q}\\]*(?:\\.[^{q}\\]*)*", re.DOTALL) for q in "'\""}
_ESCAPE = re.compile(
    r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-f]|10)[0-9a-fA-F]{4}|.)", re.DOTALL
)
_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_CONSTANTS = {
    "true": True,
    "True": True,
    "false": False,
    "False": False,
    "null": None,
    "None": None,
}


class _CutShortError(ValueError):
    """The text ends where more must follow."""


class LiteralReader:
    """Reads one text once, from left to right. It raises ValueError for a malformed one."""

    def __init__(
        self,
        text: str,
        *,
        quotes: Mapping[str, str] | None = None,
        bare_keys: bool = False,
        is_whole: bool = True,
    ) -> None:
        """`quotes` pairs the marks around strings that have no escapes."""
        self._text, self._at = text, 0
        self._quotes, self._bare_keys, self._is_whole = quotes or {}, bare_keys, is_whole

    def value(self) -> Any:
        """Read the text as one value. If it is not whole, return what it has so far."""
        value = self._value(0)
        self._end()
        return value

    def calls(self) -> list[dict[str, Any]]:
        """Read `[f(a=1), g()]`, or such calls without the brackets and commas."""
        if self._take("["):
            calls = [self._call() for _ in self._items("]")]
        else:
            calls = [self._call()]
            while self._take(",") or not self._is_at_end():
                calls.append(self._call())
        self._end()
        return calls

    def _call(self) -> dict[str, Any]:
        name, arguments = self._word(_NAME), {}
        self._expect("(")
        for _ in self._items(")"):
            key = self._word(_NAME)
            self._expect("=")
            arguments[key] = self._value(0)
        return {"name": name, "arguments": arguments}

    def _value(self, depth: int) -> Any:
        if depth > _DEEPEST:
            raise ValueError("the value is nested too deeply")
        if (string := self._string()) is not None:
            return string
        if self._take("{"):
            members = {}
            try:
                for _ in self._items("}"):
                    key = self._key()
                    members[key] = self._value(depth + 1)
            except _CutShortError:
                if self._is_whole:
                    raise
            return members
        for opening, closing in ("[]", "()"):
            if self._take(opening):
                return [self._value(depth + 1) for _ in self._items(closing)]
        if _NUMBER.match(self._text, self._at):
            return json.loads(self._word(_NUMBER))
        word = self._word(_NAME)
        return _CONSTANTS[word] if word in _CONSTANTS else self._fail()

    def _key(self) -> str:
        key = self._string()
        if key is None:
            key = self._word(_BARE_KEY) if self._bare_keys else self._fail()
        self._expect(":")
        return key

    def _string(self) -> str | None:
        text = self._text
        for opening, closing in self._quotes.items():
            if self._take(opening):
                start, end = self._at, text.find(closing, self._at)
                if end < 0:
                    self._at = len(text)
                    return (
                        self._fail() if self._is_whole else _before_part_of(closing, text[start:])
                    )
                self._at = end + len(closing)
                return text[start:end]
        for quote, body in _QUOTED.items():
            if self._take(quote):
                found = body.match(text, self._at)
                assert found is not None
                self._at = found.end()
                self._expect(quote)
                # Going through UTF-16 joins the halves of a surrogate pair.
                halves = _ESCAPE.sub(_unescaped, found[0]).encode("utf-16", "surrogatepass")
                return halves.decode("utf-16", "replace")
        return None

    def _items(self, closing: str) -> Iterator[None]:
        """Yield when an item is next, and consume the commas and the closing bracket."""
        while not self._take(closing):
            yield
            if not self._take(","):
                self._expect(closing)
                return

    def _word(self, kind: re.Pattern[str]) -> str:
        self._is_at_end()
        found = kind.match(self._text, self._at) or self._fail()
        self._at = found.end()
        return found[0]

    def _take(self, mark: str) -> bool:
        is_next = not self._is_at_end() and self._text.startswith(mark, self._at)
        self._at += len(mark) * is_next
        return is_next

    def _expect(self, mark: str) -> None:
        if not self._take(mark):
            self._fail()

    def _end(self) -> None:
        if not self._is_at_end():
            self._fail()

    def _is_at_end(self) -> bool:
        """Skip whitespace, and return whether nothing follows it."""
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        return self._at == len(self._text)

    def _fail(self) -> NoReturn:
        kind = _CutShortError if self._is_at_end() else ValueError
        raise kind(f"the value is malformed at position {self._at}")


def _unescaped(escape: re.Match[str]) -> str:
    name = escape[1]
    return chr(int(name[1:], 16)) if len(name) > 1 else _ESCAPES.get(name, escape[0])


def _before_part_of(mark: str, text: str) -> str:
    size = next(size for size in range(len(mark), -1, -1) if text.endswith(mark[:size]))
    return text[: len(text) - size]
