"""Translates GBNF to Lark, word by word.

llguidance's own converter makes lexemes of whole rules, and its greedy lexer then refuses valid
text. Here a grammar without recursion is one lexeme, and any other has a lexeme per character.
"""

import graphlib
import re
from collections.abc import Iterator

from . import lark
from .lark import GrammarError

_WORD = re.compile(
    r"""(?P<space> \s+ | \#[^\n]* )
      | (?P<head> [\w-]+ (?=\s*::=) ) \s*::=
      | (?P<name> [\w-]+ )
      | " (?P<string> (?:[^"\\]|\\.)* ) "
      | \[ (?P<set> (?:[^\]\\]|\\.)* ) \]
      | (?P<repeat> [*+?] | \{ \s*\d+\s* (?:,\s*\d*\s*)? \} )
      | (?P<mark> [()|.] )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": r" \t\n\r\f\v"}

_Words = list[tuple[str, str]]


def translate(
    text: str, prefix: str, *, stands_alone: bool, is_first: bool = True
) -> tuple[str, list[str]]:
    """Return the name of the start rule, and the rules. All names begin with `prefix`."""
    rules = _split(text.removeprefix("\ufeff"))
    nests = sum(word == "(" or kind == "repeat" for each in rules.values() for kind, word in each)
    lark.check_parts(len(rules) + nests, "rules, groups and repetitions")
    uses = {rule: {word for kind, word in words if kind == "name"} for rule, words in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise GrammarError(f"the rule {min(missing)[:80]!r} is not defined")
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        stands_alone = False
    if not stands_alone:
        widest = _most_alternatives(rules, is_first)
        lark.check_parts(widest, "alternatives in a group", lark.MOST_CHOICES)
    prefix = prefix.upper() if stands_alone else prefix  # Lexemes have capital names.
    names = {rule: f"{prefix}_{number}" for number, rule in enumerate(rules)}
    return names["root"], [f"{names[rule]}: {_body(rule, rules[rule], names)}" for rule in rules]


def _split(text: str) -> dict[str, _Words]:
    rules: dict[str, _Words] = {}
    words: _Words | None = None
    at = 0
    while at < len(text):
        found = _WORD.match(text, at)
        kind = found.lastgroup if found else None
        if not found or not kind or (words is None and kind not in ("space", "head")):
            line = text.count("\n", 0, at) + 1
            raise GrammarError(f"cannot read {text[at : at + 20]!r} in line {line}")
        if kind == "head":
            if found[kind] in rules:
                raise GrammarError(f"the rule {found[kind][:80]!r} is defined twice")
            words = rules[found[kind]] = []
        elif kind != "space" and words is not None:
            words.append((kind, found[kind]))
        at = found.end()
    return rules


def _most_alternatives(rules: dict[str, _Words], is_first: bool) -> int:
    """Measure the widest group that can be reached once the output has begun."""
    most, waiting = 1, [("root", is_first)]
    seen = set(waiting)
    while waiting:
        rule, is_first = waiting.pop()
        groups = [(1, is_first)]
        for kind, word in rules[rule]:
            if (kind, word) == ("mark", "("):
                groups.append((1, is_first))
            elif (kind, word) == ("mark", "|"):
                count, is_first = groups.pop()
                groups.append((count + 1, is_first))
                most = most if is_first else max(most, count + 1)
            else:
                if (kind, word) == ("mark", ")") and len(groups) > 1:
                    groups.pop()
                elif kind == "name" and (word, is_first) not in seen:
                    seen.add((word, is_first))
                    waiting.append((word, is_first))
                is_first = False
    return most


def _body(rule: str, words: _Words, names: dict[str, str]) -> str:
    parts, depth = ["("], 1
    for kind, word in [*words, ("mark", ")")]:
        is_empty = parts[-1] in ("(", "|")
        if depth == 0 or (kind == "repeat" and is_empty):
            raise GrammarError(f"the rule {rule[:80]!r} has a stray {word if depth else ')'!r}")
        if kind == "name":
            parts.append(names[word])
        elif kind == "string":
            parts.append(lark.characters("".join(map(_character, _spellings(word)))))
        elif kind == "set":
            parts.append(_set(word))
        elif word == ".":
            parts.append("/(?s:.)/")
        else:
            depth += (word == "(") - (word == ")")
            parts += ['""', word] if is_empty and word in "|)" else ["".join(word.split())]
    if depth:
        raise GrammarError(f"the rule {rule[:80]!r} has an unclosed '('")
    return " ".join(parts)


def _spellings(text: str) -> Iterator[str]:
    return (found[0] for found in _CHARACTER.finditer(text))


def _character(spelling: str) -> str:
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code > 0x10FFFF or 0xD800 <= code < 0xE000:
            raise GrammarError(f"{spelling} is not a character")
        return chr(code)
    if len(spelling) == 2 and spelling[1].isalnum():
        if spelling[1] not in _ESCAPES:
            raise GrammarError(f"the escape {spelling} is unknown")
        return _ESCAPES[spelling[1]]
    return spelling[-1]


def _set(text: str) -> str:
    """Translate a character set. Members go by number, as a regex's set has more special ones."""
    spellings = list(_spellings(text.removeprefix("^")))
    members: list[str] = []
    for index, spelling in enumerate(spellings):
        if spelling == "-" and 0 < index < len(spellings) - 1 and "-" not in members[-2:]:
            members.append("-")
        else:
            members.append(_CLASSES.get(spelling) or f"\\x{{{ord(_character(spelling)):x}}}")
    return f"/[{'^' * text.startswith('^')}{''.join(members)}]/"
