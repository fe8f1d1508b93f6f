"""Reads GBNF, with what xgrammar adds to it when it prints a grammar.

llguidance's own converter makes lexemes of whole rules, and its greedy lexer then refuses valid
text.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from . import lark
from .lark import GrammarError
from .macros import MACROS, Macros, Words
from .matcher import Vocabulary
from .tree import nodes, patterns, ranges
from .tree.fuel import Fuel
from .tree.nodes import Node

_WORD = re.compile(
    rf"""(?P<space> \s+ | \#[^\n]* )
      | (?P<head> [\w-]+ (?: \[ [\w\s=,."]{{1,200}} \] )? ) \s*::=
      | (?P<macro> {"|".join(MACROS)} ) \(
      | (?P<name> [\w-]+ )
      | " (?P<string> (?:[^"\\]|\\.)* ) "
      | \[ (?P<set> (?:[^\]\\]|\\.)* ) \]
      | (?P<repeat> [*+?] | \{{ \s*\d{{1,10}}\s* (?:,\s*(?:(?:\d{{1,10}}|-1)\s*)?)? \}} )
      | (?P<mark> \(= | [()|.,=] )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_OPEN, _CLOSE, _LOOK_AHEAD = ("mark", "("), ("mark", ")"), ("mark", "(=")
_MOST_LEVELS = 26


def read(text: str, vocabulary: Vocabulary, fuel: Fuel) -> Node:
    return assemble(*_split(text.removeprefix("\ufeff")), "root", vocabulary, fuel)


def assemble(
    rules: dict[str, Words], options: dict[str, str], root: str, vocabulary: Vocabulary, fuel: Fuel
) -> Node:
    nests = sum(word == _OPEN or word[0] == "repeat" for each in rules.values() for word in each)
    lark.check_parts(len(rules) + nests, "rules, groups and repetitions")
    named: dict[str, Node] = {name: nodes.Rule() for name in rules}
    holders = {name: rule for name, rule in named.items() if isinstance(rule, nodes.Rule)}
    macros = Macros(named, vocabulary, fuel)
    macros.rule(root)
    # A rule that names no other stands where it is used, which lets it join its neighbours.
    for name, words in rules.items():
        if not any(kind == "name" and word in rules for kind, word in words):
            body = _body(name, words, options.get(name), macros)
            if isinstance(body, nodes.Characters | nodes.Lexeme | nodes.Text | nodes.Tokens):
                named[name] = body
                del holders[name]
    while True:  # A rule that allows nothing is cut out of its users, which may leave them so too.
        for name, rule in holders.items():
            rule.body = _body(name, rules[name], options.get(name), macros)
        if not (dead := [name for name, rule in holders.items() if rule.body is nodes.NEVER]):
            break
        fuel.spend(3 * sum(map(len, rules.values())))
        for name in dead:
            named[name] = holders.pop(name).body
    for rule in _recursive(list(holders.values())):
        rule.is_recursive = True
    return named[root]


def is_regular(root: Node) -> bool:
    """Tell whether the grammar can be one lexeme."""
    return not any(
        isinstance(node, nodes.Text | nodes.Tokens)
        or (isinstance(node, nodes.Rule) and node.is_recursive)
        or (isinstance(node, nodes.Lexeme) and not node.fallback)
        for node in nodes.walk(root)
    )


def unreadable(text: str, at: int) -> GrammarError:
    line = text.count("\n", 0, at) + 1
    return GrammarError(f"cannot read {text[at : at + 20]!r} in line {line}")


def new_rule(rules: dict[str, Words], name: str) -> Words:
    if name in rules:
        raise GrammarError(f"the rule {name[:80]!r} is defined twice")
    return rules.setdefault(name, [])


def _split(text: str) -> tuple[dict[str, Words], dict[str, str]]:
    """Return each rule's words, and the options in brackets after its name."""
    rules: dict[str, Words] = {}
    options: dict[str, str] = {}
    words: Words | None = None
    at = 0
    while at < len(text):
        found = _WORD.match(text, at)
        kind = found.lastgroup if found else None
        if not found or not kind or (words is None and kind not in ("space", "head")):
            raise unreadable(text, at)
        if kind == "head":
            name, _, bracketed = found[kind].partition("[")
            words, options[name] = new_rule(rules, name), bracketed[:-1]
        elif kind != "space" and words is not None:
            is_text = kind == "string"
            word = "".join(map(_character, _spellings(found[kind]))) if is_text else found[kind]
            words.append((kind, word))
        at = found.end()
    return {name: list(_own_rules_first(each, rules)) for name, each in rules.items()}, options


def _own_rules_first(words: Words, rules: dict[str, Words]) -> Iterator[tuple[str, str]]:
    """Read `Token(` as a rule and a group, if the grammar has its own rule of that name."""
    for kind, word in words:
        yield from [("name", word), _OPEN] if kind == "macro" and word in rules else [(kind, word)]


def _body(rule: str, words: Words, options: str | None, macros: Macros) -> Node:
    # Each open group has its opening word, and its alternatives so far.
    groups: list[tuple[tuple[str, str], list[list[Node]]]] = [(_OPEN, [[]])]
    rest = iter(words)
    for kind, word in rest:
        parts = groups[-1][1][-1]
        if (kind, word) in (_OPEN, _LOOK_AHEAD):
            groups.append(((kind, word), [[]]))
            if len(groups) > _MOST_LEVELS + 1:
                raise GrammarError(f"the rule {rule[:80]!r} nests groups too deeply")
        elif (kind, word) == _CLOSE and len(groups) > 1:
            opening, alternatives = groups.pop()
            if opening == _OPEN:  # A look-ahead only tells xgrammar what follows a rule anyway.
                groups[-1][1][-1].append(_either(alternatives))
        elif (kind, word) == ("mark", "|"):
            groups[-1][1].append([])
        elif kind == "repeat" and parts:
            parts[-1] = _repeated(rule, parts[-1], word)
        elif kind == "macro":
            parts.append(macros.call(word, rest))
        elif kind in ("name", "pattern"):
            parts.append(macros.rule(word) if kind == "name" else macros.pattern(word))
        elif kind == "string":
            parts.append(nodes.Literal(word))
        elif kind == "set" or word == ".":
            parts.append(_set(word) if kind == "set" else nodes.ANY_CHARACTER)
        else:
            raise GrammarError(f"the rule {rule[:80]!r} has a stray {word!r}")
    if len(groups) > 1:
        raise GrammarError(f"the rule {rule[:80]!r} has an unclosed '('")
    body = _as_loop(macros.rule(rule), _either(groups[0][1]))
    return _with_options(rule, body, options) if options else body


def _either(alternatives: list[list[Node]]) -> Node:
    return nodes.choice(nodes.sequence(*each) for each in alternatives)


def _repeated(rule: str, part: Node, word: str) -> Node:
    least, most = patterns.count(word)
    if most is not None and most < least:
        raise GrammarError(f"the rule {rule[:80]!r} has the empty range {word}")
    node = nodes.repeat(part, least, most)
    if isinstance(part, nodes.Characters) and not part.source and max(least, most or 0) > 1:
        bounds = f"{{{least},{'' if most is None else most}}}"
        return nodes.exact_lexeme(f"/{ranges.pattern(part.ranges)}{bounds}/", node)
    return node


def _as_loop(rule: Node, body: Node) -> Node:
    """Turn the alternatives that end with the rule itself into a repetition."""
    rounds, ends = [], []
    for option in body.options if isinstance(body, nodes.Choice) else [body]:
        if isinstance(option, nodes.Sequence) and option.parts[-1] is rule:
            rounds.append(nodes.sequence(*option.parts[:-1]))
        else:
            ends.append(option)
    if not rounds or not ends:
        return body
    return nodes.sequence(nodes.repeat(nodes.choice(rounds)), nodes.choice(ends))


def _with_options(rule: str, body: Node, options: str) -> Node:
    """Apply a bound, on the rules where xgrammar prints one for a structural tag."""
    if found := re.fullmatch(r"\s*(max_chars|max_tokens)\s*=\s*(\d{1,10})\s*", options):
        most, counts_tokens = int(found[2]), found[1] == "max_tokens"
        if isinstance(body, nodes.Text) and not body.branches and not counts_tokens:
            return nodes.free_text(body.excludes, most)
        counted = nodes.Tokens if counts_tokens else nodes.Characters
        if isinstance(body, nodes.Repeat) and body.most is None and isinstance(body.part, counted):
            return _repeated(rule, body.part, f"{{{body.least},{most}}}")
    raise GrammarError(f"the rule {rule[:80]!r} cannot have the option [{options}]")


def _recursive(rules: list[nodes.Rule]) -> set[nodes.Rule]:
    """Return the rules that lie on a cycle, or between two."""
    users: dict[nodes.Rule, set[nodes.Rule]] = {rule: set() for rule in rules}
    uses = {rule: {each for each in _rules_in(rule.body) if each in users} for rule in rules}
    for rule, used in uses.items():
        for each in used:
            users[each].add(rule)
    return _after_a_cycle(uses) & _after_a_cycle(users)


def _rules_in(body: Node) -> Iterator[nodes.Rule]:
    waiting = [body]
    for node in waiting:  # The list grows on the way.
        if isinstance(node, nodes.Rule):
            yield node
        else:
            waiting += node.children


def _after_a_cycle(edges: Mapping[nodes.Rule, set[nodes.Rule]]) -> set[nodes.Rule]:
    incoming = Counter(target for targets in edges.values() for target in targets)
    free = [rule for rule in edges if not incoming[rule]]
    for rule in free:  # The list grows on the way.
        incoming.subtract(edges[rule])
        free += (target for target in edges[rule] if not incoming[target])
    return edges.keys() - free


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


def _set(text: str) -> Node:
    waiting = list(_spellings(text.removeprefix("^")))[::-1]
    spans: list[tuple[int, int]] = []
    while waiting:
        first = last = waiting.pop()
        if first[0] == "\\" and first[1:] in ranges.CLASSES:
            spans += ranges.CLASSES[first[1]]
            continue
        if len(waiting) > 1 and waiting[-1] == "-":
            _, last = waiting.pop(), waiting.pop()
        spans.append((ord(_character(first)), ord(_character(last))))
    if any(high < low for low, high in spans):
        raise GrammarError(f"the set [{text[:80]}] has a range that runs backwards")
    return nodes.characters(ranges.negated(spans) if text.startswith("^") else ranges.merged(spans))
