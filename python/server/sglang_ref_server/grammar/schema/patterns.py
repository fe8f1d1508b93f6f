"""Parses a schema's regular expression, for the uses that llguidance cannot make of one."""

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from .work import spend

END = 0x110000
Ranges = tuple[tuple[int, int], ...]  # Each is half open. They are sorted, and none touch.


class PatternError(Exception):
    """Why no automaton can be made of a pattern."""


@dataclass(frozen=True, eq=False)
class Node:
    kind: str  # set, sequence, choice, repeat, ahead, not_ahead, start or end
    parts: tuple["Node", ...] = ()
    ranges: Ranges = ()
    least: int = 0
    most: float = math.inf


def united(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def _inverted(ranges: Ranges) -> Ranges:
    edges = [0, *itertools.chain(*ranges), END]
    return tuple(pair for pair in zip(edges[::2], edges[1::2], strict=True) if pair[0] < pair[1])


def _of(characters: str) -> Ranges:
    return united((ord(each), ord(each) + 1) for each in characters)


def literal(text: str) -> Node:
    """Return a pattern for just this text."""
    spend(len(text))
    return Node("sequence", (*(Node("set", ranges=_of(each)) for each in text), Node("end")))


def anything(least: int = 0, most: float = math.inf) -> Node:
    return Node("repeat", (Node("set", ranges=((0, END),)),), least=least, most=most)


_CLASSES = {
    "d": ((48, 58),),
    "w": ((48, 58), (65, 91), (95, 96), (97, 123)),
    "s": united([(0x2000, 0x200B), *_of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000")]),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_ESCAPE = re.compile(r"\\(?:[xu]\{(\w{1,6})\}|x(\w\w)|u(\w{4})|([pP])(?:\{(\w+)\}|(\w))|(.))", re.S)
_GROUP = re.compile(r"\((?:\?(?:([=!])|:|P?<\w+>))?")
_REPEAT = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,([0-9]{1,9})?)?\})\??")
_NO_LEAST = re.compile(r"\{,[0-9]*\}")
_FLAGS = re.compile(r"\^?\(\?([is]+)\)")


@functools.cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    for name, run in itertools.groupby(range(END), lambda code: unicodedata.category(chr(code))):
        codes = list(run)
        for key in (name, name[0]):
            found.setdefault(key, []).append((codes[0], codes[-1] + 1))
    return found


def parse(text: str) -> Node:
    """Return a pattern for the strings in which `text` is found."""
    spend(len(text))
    try:
        return Node("sequence", (anything(), _Parser(text).whole()))
    except RecursionError:
        raise PatternError("the pattern is nested too deeply") from None


class _Parser:
    """A position in one pattern's text."""

    def __init__(self, text: str) -> None:
        flags = _FLAGS.match(text)
        self._flags = flags[1] if flags else ""
        self._text, self._at = text.replace(f"(?{self._flags})", "", 1) if flags else text, 0

    def whole(self) -> Node:
        node = self._choice()
        if self._at < len(self._text):
            raise self._error()
        return node

    def _error(self) -> PatternError:
        return PatternError(
            f"{self._text[self._at : self._at + 12]!a} is not supported in a pattern"
        )

    def _take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        self._at += is_next * len(text)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _choice(self) -> Node:
        options: list[list[Node]] = [[]]
        while self._text[self._at : self._at + 1] not in ("", ")"):
            if self._take("|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom()))
        return Node("choice", tuple(Node("sequence", tuple(each)) for each in options))

    def _repeated(self, node: Node) -> Node:
        if not (found := self._match(_REPEAT)):
            return node
        sign, least, comma, most = found.groups()
        if sign:
            return Node("repeat", (node,), (), int(sign == "+"), 1 if sign == "?" else math.inf)
        limit = int(most) if most else math.inf if comma else int(least)
        if limit < int(least):
            raise PatternError(f"the counts of {found[0]} are out of order")
        return Node("repeat", (node,), (), int(least), limit)

    def _atom(self) -> Node:
        # Some dialects read `{,3}` as a count, and others as text.
        if self._text[self._at] in "*+?" or _NO_LEAST.match(self._text, self._at):
            raise self._error()
        if group := self._match(_GROUP):
            inner = self._choice()
            if not self._take(")"):
                raise PatternError("a group of the pattern is not closed")
            return (
                Node("ahead" if group[1] == "=" else "not_ahead", (inner,)) if group[1] else inner
            )
        if self._take("^") or self._take(r"\A"):
            return Node("start")
        if self._take("$") or self._take(r"\z") or self._take(r"\Z"):
            return Node("end")
        if self._take("."):
            return Node("set", ranges=_inverted(_of("" if "s" in self._flags else "\n")))
        return Node("set", ranges=self._class() if self._take("[") else self._folded(self._one()))

    def _class(self) -> Ranges:
        is_inverted, ranges = self._take("^"), list[tuple[int, int]]()
        while not self._take("]"):
            if self._text.startswith(("[:", "&&"), self._at):  # Dialects disagree on these.
                raise self._error()
            first = self._one()
            if _is_single(first) and not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._one()
                if _is_single(last) and last < first:
                    raise PatternError("a range of the pattern is out of order")
                first = (
                    ((first[0][0], last[0][1]),) if _is_single(last) else first + last + _of("-")
                )
            ranges += first
        folded = self._folded(united(ranges))
        return _inverted(folded) if is_inverted else folded

    def _folded(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        spend(20 * len(ranges))
        letters = (chr(code) for low, high in ranges for code in range(low, min(high, 128)))
        return united([*ranges, *_of("".join(letters).swapcase())])

    def _one(self) -> Ranges:
        """Read a character, or an escape."""
        start = self._at
        if start == len(self._text):
            raise PatternError("a class of the pattern is not closed")
        if not (found := self._match(_ESCAPE)):
            self._at += 1
            return _of(self._text[start])
        code, other = found[1] or found[2] or found[3], found[7]
        if code and re.fullmatch("[0-9a-fA-F]+", code) and int(code, 16) < END:
            return _of(chr(int(code, 16)))
        if found[4]:
            spend(100_000)
            if ranges := united(_categories().get(found[5] or found[6], ())):
                return ranges if found[4] == "p" else _inverted(ranges)
        elif other and other.lower() in _CLASSES:
            return _CLASSES[other] if other.islower() else _inverted(_CLASSES[other.lower()])
        elif other and (other in _CONTROLS or not other.isalnum()):
            return _of(_CONTROLS.get(other, other))
        self._at = start
        raise self._error()


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][1] == ranges[0][0] + 1
