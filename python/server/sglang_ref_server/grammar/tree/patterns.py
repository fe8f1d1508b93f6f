"""Reads a regex into a tree, so that it can stand beside other text."""

import re

from .. import lark
from . import nodes, ranges
from .nodes import Node
from .ranges import Ranges

_ESCAPE = r"\\(?:[xuUpP]\{[^}]{1,60}\}|x\w{2}|u\w{4}|U\w{8}|[pP]?.)"
_WORD = re.compile(
    rf"""(?P<flags> \(\? [is]* [:)] )
       | (?P<open> \( (?: \?P?<\w+> | (?!\?) ) )
       | (?P<count> (?: [*+?] | \{{\d{{1,9}}(?:,\d{{0,9}})?\}} ) ) \??
       | (?P<set> \[ (?: \^ | (?!\^) ) (?: \\. | [^\]\[\\] )+ \] )
       | (?P<single> {_ESCAPE} | [^(\[{{\\] )""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Unreadable(Exception):
    """The pattern has rare syntax, or a mistake."""


def lexeme(pattern: str) -> Node:
    source = lark.regex(pattern)
    try:
        return nodes.exact_lexeme(source, read(pattern))
    except Unreadable:  # llguidance may know the syntax, and else names the mistake.
        shape = nodes.repeat(nodes.ANY_CHARACTER)
        return nodes.Lexeme(source, shape, f"the pattern {pattern[:80]!r}", is_open=True)


def count(word: str) -> tuple[int, int | None]:
    """Read a repetition. One without an upper bound may give it as -1."""
    if word in _COUNTS:
        return _COUNTS[word]
    least, comma, most = (each.strip() for each in word[1:-1].partition(","))
    return int(least), (None if most in ("", "-1") else int(most)) if comma else int(least)


def read(pattern: str, within: Ranges = ranges.ALL) -> Node:
    """Return the tree, without the characters that are not `within` the given ones."""
    groups: list[tuple[list[list[Node]], str]] = []
    options: list[list[Node]] = [[]]
    at, flags = 0, ""
    while at < len(pattern):
        if not (found := _WORD.match(pattern, at)):
            raise Unreadable
        kind, at = found.lastgroup, found.end()
        word, parts = found[kind or 0], options[-1]
        if kind in ("flags", "open"):
            if not word.endswith(")"):
                groups.append((options, flags))
                options = [[]]
            flags += word[2:-1] if kind == "flags" else ""
        elif kind == "count" and parts:
            least, most = count(word)
            if most is not None and most < least:
                raise Unreadable
            parts[-1] = nodes.repeat(parts[-1], least, most)
        elif word == "|":
            options.append([])
        elif word == ")" and groups:
            group = _either(options)
            options, flags = groups.pop()
            options[-1].append(group)
        elif (word == "^" and not parts) or (word == "$" and pattern[at : at + 1] in "|)"):
            continue
        elif kind == "count" or word in ("^", "$", ")"):
            raise Unreadable
        else:
            parts.append(_characters(word, flags, within))
    if groups:
        raise Unreadable
    return _either(options)


def _either(options: list[list[Node]]) -> Node:
    return nodes.choice(nodes.sequence(*each) for each in options)


def _characters(word: str, flags: str, within: Ranges) -> Node:
    if word == ".":
        members = ranges.negated(ranges.of("" if "s" in flags else "\n"))
    elif "i" in flags or re.search(r"\\[pP]|&&|--|~~", word):
        if within != ranges.ALL or re.fullmatch(r"\\[bBAz<>]", word):
            raise Unreadable
        return nodes.Characters(ranges.ALL, lark.regex(f"(?{flags}:{word})"))
    elif word.startswith("["):
        pairs = _MEMBER.findall(word[1:-1].removeprefix("^"))
        members = ranges.merged(span for pair in pairs for span in _members(*pair))
        members = ranges.negated(members) if word[1] == "^" else members
    else:
        members = _members(word, "")
    return nodes.characters(ranges.without(members, ranges.negated(within)))


def _members(first: str, last: str) -> Ranges:
    if not last and first[0] == "\\" and (known := ranges.CLASSES.get(first[1:].lower())):
        return ranges.negated(known) if first[1].isupper() else known
    low, high = _code(first), _code(last or first)
    if not low <= high <= ranges.ALL[-1][1]:
        raise Unreadable
    return ((low, high),)


def _code(word: str) -> int:
    if len(word) == 1 or (len(word) == 2 and not word[1].isalnum()):
        return ord(word[-1])
    if word[1:] in _CONTROLS:
        return ord(_CONTROLS[word[1]])
    if not re.fullmatch(r"\\[xuU]\{?[0-9a-fA-F]{1,8}\}?", word):
        raise Unreadable
    return int(word[2:].strip("{}"), 16)
