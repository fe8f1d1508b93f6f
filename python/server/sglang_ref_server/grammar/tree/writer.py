"""Writes a tree as Lark rules."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from .. import lark
from ..lark import GrammarError
from ..matcher import OutOfFuel, Vocabulary
from . import nodes, ranges, rivals, scanner
from .fuel import Fuel
from .nodes import Lexeme, Node, Tokens
from .ranges import Ranges

_OPTIONAL_FUEL = 500_000


def as_rules(root: Node, vocabulary: Vocabulary, fuel: Fuel) -> tuple[str, list[str]]:
    """Return the start expression, and the rules that it refers to."""
    runs = _settle(root, vocabulary, fuel)
    tokens = [each for each in nodes.walk(root) if isinstance(each, Tokens)]
    return _Writer(runs, _token_lexemes(tokens, vocabulary, fuel), fuel).write(root)


def as_lexeme(root: Node, fuel: Fuel) -> tuple[str, list[str]]:
    """Write a whole grammar as one lexeme. It must have no recursion, free text or tokens."""
    return _Writer(None, {}, fuel, is_lexeme=True).write(root)


def _settle(root: Node, vocabulary: Vocabulary, fuel: Fuel) -> dict[Node, int] | None:
    """Replace each lexeme that has a rival. Return the bytes that end runs, if they are known."""
    while True:
        lexemes = [each for each in nodes.walk(root) if isinstance(each, Lexeme)]
        unsafe = {each for each in lexemes if not each.replacement}
        has_tokens = any(isinstance(each, Tokens) for each in nodes.walk(root))
        # A lexeme for each character needs no proof, so the search is then only worth a little.
        is_optional = not (fuel.is_trial or has_tokens or any(each.family for each in unsafe))
        share = Fuel(is_trial=False, most=_OPTIONAL_FUEL) if is_optional else fuel
        runs = None
        try:
            found = rivals.find(root, vocabulary.ends, share)
            runs, unsafe = found.loops, found.lexemes
        except OutOfFuel:
            if not is_optional:
                raise
        if not unsafe:
            return runs
        for lexeme in filter(unsafe.__contains__, lexemes):
            if lexeme.fallback is None:
                raise GrammarError(f"{lexeme.name} cannot be told from the text around it")
            lexeme.replacement = lexeme.fallback()


class _Writer:
    """Names each node once, and writes its rule later, since a chain of them can be long."""

    def __init__(
        self,
        runs: dict[Node, int] | None,
        tokens: dict[Tokens, str],
        fuel: Fuel,
        *,
        is_lexeme: bool = False,
    ) -> None:
        self._runs, self._tokens, self._fuel, self._is_lexeme = runs, tokens, fuel, is_lexeme
        self._names: dict[Node, str] = {}
        self._waiting: list[Node] = []
        self._rules: list[str] = []

    def write(self, root: Node) -> tuple[str, list[str]]:
        if root is nodes.NEVER:
            raise GrammarError("allows no output")
        start = self._refer(root)
        for node in self._waiting:  # The list grows on the way.
            self._rules.append(f"{self._names[node]}: {self._body(node)}")
        return start, self._rules

    def _refer(self, node: Node) -> str:
        if isinstance(node, Lexeme) and self._is_lexeme:
            return self._refer(node.shape)
        if isinstance(node, Lexeme) and node.replacement:
            return self._refer(node.replacement)
        if isinstance(node, nodes.Literal):
            return lark.string(node.text) if self._is_lexeme else lark.characters(node.text)
        if isinstance(node, nodes.Characters):
            return node.source or _one_of(node.ranges)
        if node not in self._names:
            self._names[node] = f"{self._prefix(node)}{len(self._names)}"
            self._waiting.append(node)
        return self._names[node]

    def _prefix(self, node: Node) -> str:
        """Lexemes have capital names, and `cost.py` counts the uses of what may be shared."""
        if self._is_lexeme:
            return "EBNF_"
        if isinstance(node, Lexeme) and not node.source.startswith("%"):
            return "PART"
        return "shared" if isinstance(node, nodes.Rule | nodes.Text) else "part"

    def _body(self, node: Node) -> str:
        if isinstance(node, nodes.Sequence):
            return " ".join(map(self._refer, node.parts))
        if isinstance(node, nodes.Choice):
            return " | ".join(map(self._refer, node.options))
        if isinstance(node, nodes.Repeat):
            return self._repeat(node)
        if isinstance(node, nodes.Text):
            return self._text(node)
        if isinstance(node, nodes.Rule):
            if node.body is nodes.NEVER:
                raise GrammarError("has a recursive part that allows no output")
            return self._refer(node.body)
        if isinstance(node, Tokens):
            return self._tokens[node]
        assert isinstance(node, Lexeme)
        return node.source

    def _repeat(self, node: nodes.Repeat) -> str:
        if node.loop:
            options = node.part.options if isinstance(node.part, nodes.Choice) else [node.part]
            others = [self._refer(each) for each in options if each is not node.loop]
            part = f"({' | '.join([*self._run(node, node.loop.ranges), *others])})"
        else:
            part = self._refer(node.part)
        if node.separator is nodes.EMPTY or node.most == 1:
            return part + _count(node.least, node.most)
        more = _count(max(node.least - 1, 0), node.most and node.most - 1)
        return f"({part} ({self._refer(node.separator)} {part}){more}){'' if node.least else '?'}"

    def _run(self, loop: Node, members: Ranges) -> list[str]:
        """Return the ways to go round a loop: a run that no rival wants, or another character."""
        if self._runs is None:
            return [_one_of(members)]
        run = ranges.without(members, ranges.beginning_with(self._runs[loop]))
        rest = ranges.without(members, run)
        return [*([f"/{ranges.pattern(run)}+/"] if run else []), *([_one_of(rest)] if rest else [])]

    def _text(self, node: nodes.Text) -> str:
        """Write a rule for each state. They recur on the left, which costs a parser least."""
        name = self._names[node].replace("shared", "text")
        ways: defaultdict[int, list[str]] = defaultdict(list, {0: ['""']})
        hits: defaultdict[str, list[str]] = defaultdict(list)
        for state, members, target in scanner.moves(node, self._fuel):
            lexemes = self._run(node, members) if state == target == 0 else [_one_of(members)]
            found = hits[target] if isinstance(target, str) else ways[target]
            found += (f"{name}_{state} {each}" for each in lexemes)
        branches = [
            f"({' | '.join(each)}) {self._refer(node.branches[trigger])}"
            for trigger, each in hits.items()
        ]
        ends = [f"{name}_{state}" for state in ways]
        (ways[0] if node.loops else ends).extend(branches)
        self._rules += (f"{name}_{state}: {' | '.join(each)}" for state, each in ways.items())
        return " | ".join(ends)


def _one_of(members: Ranges) -> str:
    (low, high), *others = members
    return f"/{ranges.pattern(members)}/" if others or low < high else lark.string(chr(low))


def _count(least: int, most: int | None) -> str:
    usual = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return usual.get((least, most), f"{{{least},{'' if most is None else most}}}")


def _token_lexemes(sets: list[Tokens], vocabulary: Vocabulary, fuel: Fuel) -> dict[Tokens, str]:
    """Write the sets as choices of disjoint lexemes, as llguidance tries only one for a token."""
    namers: defaultdict[int, list[Tokens]] = defaultdict(list)
    for each in sets:
        for token in each.ids:
            namers[token].append(each)
    groups: defaultdict[tuple[frozenset[Tokens], bool], list[int]] = defaultdict(list)
    for token, those in namers.items():
        groups[frozenset(those), token in vocabulary.unwritten].append(token)
    lexemes = {key: _ids((vocabulary.alias(id),) * 2 for id in ids) for key, ids in groups.items()}
    if any(each.is_negated for each in sets):
        edges = [-1, *sorted({*namers, *vocabulary.unwritten}), len(vocabulary.tokens)]
        if gaps := [(a + 1, b - 1) for a, b in itertools.pairwise(edges) if a + 1 < b]:
            lexemes[frozenset(), False] = _ids(gaps)
    written = {}
    for each in sets:
        written[each] = " | ".join(
            lexeme
            for (those, is_unwritten), lexeme in lexemes.items()
            if (each not in those and not is_unwritten if each.is_negated else each in those)
        )
        fuel.spend(len(lexemes) + len(written[each]) // 8)
        if not written[each]:
            raise GrammarError("excludes every token")
    return written


def _ids(spans: Iterable[tuple[int, int]]) -> str:
    return f"<[{','.join(f'{low}-{high}' for low, high in spans)}]>"
