"""Compiles a format's regex into a program for `Scanner`.

Python's `re` cannot say that a match needs more text, and a checkpoint's regex could hang it. So it
only ever gets single characters to test.
"""

import enum
import functools
import re
from collections.abc import Iterable
from typing import Any, NoReturn, TypeAlias

_LONGEST_PROGRAM = 2000
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)"
_TOKEN = re.compile(
    rf"\(\?P?<\w+>|\(\?[:=!]|\(\?|\[\^?\]?(?:\\.|[^\]\\])*\]|{_ESCAPE}|.", re.DOTALL
)
_REPEAT = re.compile(r"(?:[*+?]|\{(?:(\d{1,9})|(\d{0,9}),(\d{0,9}))\})(\??)")
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "f": "\f", "v": "\v"}


class Op(enum.IntEnum):
    """An instruction is one of these and two operands. A jump counts from the instruction."""

    TEXT = enum.auto()  # The text that must come next.
    CLASS = enum.auto()  # The source of a class of characters, and its test.
    SPLIT = enum.auto()  # The jump to try first, and the jump to try if that fails.
    JUMP = enum.auto()
    SKIP = enum.auto()  # This is `.*?`.
    SAVE = enum.auto()  # A group's name, and whether this is its end.
    LOOK = enum.auto()  # The jump past the look-ahead, and whether it is negative.
    LOOKED = enum.auto()
    START = enum.auto()
    END = enum.auto()
    MATCH = enum.auto()


Instruction: TypeAlias = tuple[Op, Any, Any]
_ANCHORS = {"^": Op.START, r"\A": Op.START, r"\G": Op.START, "$": Op.END, r"\Z": Op.END}


class Pattern:
    """A compiled regex. It never changes, so threads may share it."""

    def __init__(self, source: str) -> None:
        """Raise ValueError for a regex that is malformed, or that uses what we lack."""
        self.source = source
        try:
            self.program: list[Instruction] = [*_Compiler(source).whole(), (Op.MATCH, None, None)]
        except RecursionError:
            raise ValueError("its groups are nested too deeply") from None
        self.groups = {name for op, name, _ in self.program if op is Op.SAVE}
        self.first = self._first(0)
        """A match begins with a character of these classes, unless it is at an anchor."""
        self.after_skip = {
            at: any_of(self._first(at + 1))
            for at, (op, _, _) in enumerate(self.program)
            if op is Op.SKIP
        }

    def spells(self, marker: str) -> bool:
        """Return whether the literal parts of the pattern can match this text."""
        places = {
            (at, offset)
            for at, (op, text, _) in enumerate(self.program)
            if op is Op.TEXT
            for offset in range(len(text))
        }
        for char in marker:
            fitting = [(at, i + 1) for at, i in places if self.program[at][1][i] == char]
            if not fitting:
                return False
            places = {(at, i) for at, i in fitting if i < len(self.program[at][1])}
            ended = (at + 1 for at, i in fitting if i == len(self.program[at][1]))
            places |= {(at, 0) for at in self._reached(ended) if self.program[at][0] is Op.TEXT}
        return True

    def _first(self, start: int) -> frozenset[str]:
        found = set()
        for op, operand, _ in map(self.program.__getitem__, self._reached([start])):
            if op in (Op.TEXT, Op.CLASS):
                found.add(re.escape(operand[0]) if op is Op.TEXT else operand)
            elif op in (Op.SKIP, Op.LOOKED, Op.MATCH):
                found.add(".")
        return frozenset(found)

    def _reached(self, starts: Iterable[int]) -> set[int]:
        """Return the instructions that can run before a character is read."""
        reached, waiting = set[int](), list(starts)
        while waiting:
            if (at := waiting.pop()) in reached:
                continue
            reached.add(at)
            op, first, second = self.program[at]
            if op is Op.SPLIT:
                waiting += at + first, at + second
            elif op is Op.JUMP or (op is Op.LOOK and second):
                waiting.append(at + first)
            elif op in (Op.SAVE, Op.LOOK):
                waiting.append(at + 1)
        return reached


@functools.lru_cache(maxsize=1024)
def compile_pattern(source: str) -> Pattern:
    return Pattern(source)


def any_of(classes: Iterable[str]) -> re.Pattern[str]:
    """Return a regex for one character of any of these classes."""
    return re.compile("|".join(sorted(classes)) or "(?!)", re.DOTALL)


class _Compiler:
    """Reads one regex from left to right. Each method returns the code of what it has read."""

    def __init__(self, source: str) -> None:
        self._source = source.removeprefix("(?s)")
        self._at = 0

    def whole(self) -> list[Instruction]:
        code = self._alternatives()
        if self._at < len(self._source):
            self._refuse("a ')' that closes nothing")
        return code

    def _alternatives(self) -> list[Instruction]:
        code = self._sequence()
        if not self._take("|"):
            return code
        rest = self._alternatives()
        return self._sized(
            [(Op.SPLIT, 1, len(code) + 2), *code, (Op.JUMP, len(rest) + 1, None), *rest]
        )

    def _sequence(self) -> list[Instruction]:
        code: list[Instruction] = []
        was_text = False
        while self._source[self._at : self._at + 1] not in ("", "|", ")"):
            item = self._repeated(self._atom())
            is_text = len(item) == 1 and item[0][0] is Op.TEXT
            if is_text and was_text:
                code[-1] = Op.TEXT, code[-1][1] + item[0][1], None
            else:
                code = self._sized(code + item)
            was_text = is_text
        return code

    def _atom(self) -> list[Instruction]:
        if _REPEAT.match(self._source, self._at):
            self._refuse("a repeat that is possessive, or of nothing")
        found = _TOKEN.match(self._source, self._at)
        assert found is not None
        token, self._at = found[0], found.end()
        if token[0] == "(":
            return self._group(token)
        if token in _ANCHORS:
            return [(_ANCHORS[token], None, None)]
        if token[0] in "[." or token.lower() in (r"\s", r"\w", r"\d"):
            try:
                return [(Op.CLASS, token, re.compile(token, re.DOTALL).match)]
            except re.error:
                self._refuse(f"the malformed class {token!r:.80}")
        if token[0] == "\\":
            name = token[1:]
            if re.fullmatch("[A-Za-z0-9]?", name) and name not in _CONTROLS:
                self._refuse(f"the unsupported escape {token}")
            token = chr(int(name[1:], 16)) if len(name) > 1 else _CONTROLS.get(name, name)
        return [(Op.TEXT, token, None)]

    def _group(self, opening: str) -> list[Instruction]:
        if opening == "(?":
            self._refuse("a look-behind, a flag or another unsupported kind of group")
        code = self._alternatives()
        if not self._take(")"):
            self._refuse("a '(' that is not closed")
        if opening in ("(?=", "(?!"):
            if any(op is Op.SAVE for op, _, _ in code):
                self._refuse("a named group in a look-ahead")
            return [(Op.LOOK, len(code) + 2, opening == "(?!"), *code, (Op.LOOKED, None, None)]
        if name := opening.partition("<")[2][:-1]:
            return [(Op.SAVE, name, False), *code, (Op.SAVE, name, True)]
        return code

    def _repeated(self, code: list[Instruction]) -> list[Instruction]:
        if (found := _REPEAT.match(self._source, self._at)) is None:
            return code
        self._at = found.end()
        sign, (exact, low, high, is_lazy) = found[0][0], found.groups()
        least = int(exact or low or sign == "+")
        most = int(exact or high or 1) if exact or high or sign == "?" else None
        if most is not None and most < least:
            self._refuse("a repeat whose bounds are reversed")
        if max(least, most or 0) * (len(code) + 1) > _LONGEST_PROGRAM:
            self._refuse("too many parts")

        def split(past: int) -> Instruction:
            return (Op.SPLIT, past, 1) if is_lazy else (Op.SPLIT, 1, past)

        whole, size = code * least, len(code) + 1
        if most is not None:
            for left in range(most - least, 0, -1):
                whole += [split(left * size), *code]
            return whole
        if is_lazy and size == 2 and code[0][0] is Op.CLASS and code[0][1] in (".", r"[\s\S]"):
            return [*whole, (Op.SKIP, None, None)]
        return [*whole, split(size + 1), *code, (Op.JUMP, -size, None)]

    def _take(self, char: str) -> bool:
        is_next = self._source.startswith(char, self._at)
        self._at += is_next
        return is_next

    def _sized(self, code: list[Instruction]) -> list[Instruction]:
        if len(code) > _LONGEST_PROGRAM:
            self._refuse("too many parts")
        return code

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(f"it has {what}, near position {self._at}")
