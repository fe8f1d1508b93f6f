"""Reads a tag's grammar in Lark's syntax. As in xgrammar, a terminal is a rule like any other."""

import json
import re

from .. import ebnf
from ..lark import GrammarError
from ..macros import Words
from ..matcher import Vocabulary
from ..tree.fuel import Fuel
from ..tree.nodes import Node

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_WORD = re.compile(
    rf"""(?P<space> \s+ | (?://|\#)[^\n]* )
       | (?: (?<![^\n])[?!] )? (?P<head> [\w-]+ ) [ \t]*:
       | (?P<name> [\w-]+ (?![\w\[-]) )
       | (?P<range> {_STRING} \.\. {_STRING} )
       | (?P<string> {_STRING} i? )
       | (?P<pattern> / (?:[^/\\\n]|\\.)+ / [is]* )
       | (?P<token> < [^<>\s]+ > )
       | (?P<repeat> [*+?] | \{{\d{{1,10}}(?:,\d{{0,10}})?\}} )
       | ~\s* (?P<times> \d{{1,10}} (?:\.\.\d{{1,10}})? )
       | (?P<mark> [()|\[\]] )""",
    re.VERBOSE,
)
_CLOSE = ("mark", ")")
_BRACKETS = {"[": [("mark", "(")], "]": [_CLOSE, ("repeat", "?")]}


def read(text: str, vocabulary: Vocabulary, fuel: Fuel) -> Node:
    rules: dict[str, Words] = {}
    words: Words | None = None
    at = 0
    while at < len(text):
        found = _WORD.match(text, at)
        kind = found.lastgroup if found else None
        if not found or not kind or (words is None and kind not in ("space", "head")):
            raise ebnf.unreadable(text, at)
        if kind == "head":
            words = ebnf.new_rule(rules, found[kind])
        elif kind != "space" and words is not None:
            try:
                words += _as_ebnf(kind, found[kind], vocabulary)
            except (ValueError, TypeError):
                raise ebnf.unreadable(text, at) from None
        at = found.end()
    if "start" not in rules:
        raise GrammarError("the rule 'start' is not defined")
    return ebnf.assemble(rules, {}, "start", vocabulary, fuel)


def _as_ebnf(kind: str, word: str, vocabulary: Vocabulary) -> Words:
    if kind == "range":
        low, high = (ord(json.loads(each)) for each in re.findall(_STRING, word))
        return [("pattern", f"[\\x{{{low:x}}}-\\x{{{high:x}}}]")]
    if kind == "string":
        text = json.loads(word.removesuffix("i"))
        return [("pattern", f"(?i){re.escape(text)}") if word.endswith("i") else (kind, text)]
    if kind == "pattern":
        pattern, _, flags = word[1:].rpartition("/")
        return [(kind, f"(?{flags}:{pattern})")]
    if kind == "token":
        token = vocabulary.find(int(word[2:-2]) if re.fullmatch(r"<\[\d+\]>", word) else word)
        return [("macro", "Token"), ("name", str(token)), _CLOSE]
    if kind == "times":
        return [("repeat", f"{{{word.replace('..', ',')}}}")]
    return _BRACKETS.get(word, [(kind, word)])
