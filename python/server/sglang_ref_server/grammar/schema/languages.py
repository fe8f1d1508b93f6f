"""Sets of strings, which combine freely: by "and", "or" and "not", and so with look-aheads too.

A language is what the rest of a string must be. Reading a character gives the next language, which
is Brzozowski's derivative. Nothing backtracks, so no pattern makes a match take exponential time.

A language is True, False, ("and" or "or", languages), ("not", language), or ("then", node, count,
language): the node's parts or rounds from `count` on, and then that language.
"""

import bisect
import math
from collections.abc import Iterable
from typing import Any

from .patterns import Node, PatternError
from .work import spend

Language = bool | tuple[Any, ...]
_AT_END = -1


def starting_with(node: Node) -> Language:
    return ("then", node, 0, True)


def both(languages: Iterable[Language]) -> Language:
    return _joined("and", languages)


def either(languages: Iterable[Language]) -> Language:
    return _joined("or", languages)


def opposite(language: Language) -> Language:
    if isinstance(language, bool):
        return not language
    result: Language = language[1] if language[0] == "not" else ("not", language)
    return result


def _joined(kind: str, languages: Iterable[Language]) -> Language:
    neutral, parts = kind == "and", set[Language]()
    for each in languages:
        if not isinstance(each, bool):
            parts.update(each[1] if each[0] == kind else [each])
        elif each != neutral:
            return each
    return (kind, frozenset(parts)) if len(parts) > 1 else parts.pop() if parts else neutral


def holds(language: Language, text: str) -> bool:
    for at, character in enumerate(text):
        if isinstance(language := after(language, ord(character), at == 0), bool):
            return language
    return may_end(language, not text)


def may_end(language: Language, is_first: bool) -> bool:
    return after(language, _AT_END, is_first) is True


def after(language: Language, code: int, is_first: bool) -> Language:
    try:
        return _after(language, code, is_first, ())
    except RecursionError:
        raise PatternError("the pattern is too intricate") from None


def _after(language: Language, code: int, is_first: bool, loops: tuple[Language, ...]) -> Language:
    """`loops` are the repetitions that have begun a round at this character."""
    if isinstance(language, bool):
        return language
    spend(0.5)

    def step(each: Language) -> Language:
        return _after(each, code, is_first, loops)

    if language[0] == "not":
        return opposite(step(language[1]))
    if language[0] != "then":
        return _joined(language[0], map(step, language[1]))
    _, node, count, rest = language
    if node.kind == "set":
        at = bisect.bisect(node.ranges, (code, math.inf))
        return rest if at and code < node.ranges[at - 1][1] else False
    if node.kind == "sequence":
        if count + 1 < len(node.parts):
            rest = ("then", node, count + 1, rest)
        return step(("then", node.parts[count], 0, rest) if node.parts else rest)
    if node.kind == "choice":
        return either(step(("then", part, 0, rest)) for part in node.parts)
    if node.kind == "repeat":
        done = count >= node.least and step(rest)
        if count >= node.most or language in loops or done is True:
            return done
        # Beyond the least count of an endless repetition, all counts are alike.
        count = min(count + 1, node.least) if node.most == math.inf else count + 1
        again = ("then", node.parts[0], 0, ("then", node, count, rest))
        return either([done, _after(again, code, is_first, (*loops, language))])
    if node.kind in ("ahead", "not_ahead"):
        ahead = step(starting_with(node.parts[0]))
        return both([ahead if node.kind == "ahead" else opposite(ahead), step(rest)])
    return (is_first if node.kind == "start" else code == _AT_END) and step(rest)


def sets_in(languages: Iterable[Language]) -> set[tuple[tuple[int, int], ...]]:
    """Collect the sets of characters that these languages tell apart."""
    found = set()
    parts: list[Any] = list(languages)
    for part in parts:  # The list grows on the way.
        spend(0.2)
        if isinstance(part, Node):
            found.add(part.ranges)
            parts += part.parts
        elif isinstance(part, tuple):
            parts += part[1] if part[0] in ("and", "or") else part[1::2]
    return found
