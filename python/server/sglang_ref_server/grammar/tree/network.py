"""A finite automaton that reads at least what a tree does, with a copy of a node for each use."""

import functools
import itertools
from collections import defaultdict
from typing import NamedTuple

from . import nodes, ranges, scanner
from .fuel import Fuel
from .nodes import Lexeme, Node, Rule, Tokens
from .ranges import Ranges

START, END = 0, 1


class Step(NamedTuple):
    reads: Ranges | Tokens
    target: int
    lexeme: tuple[Lexeme, int] | None = None  # The number tells the lexeme's uses apart.
    loop: Node | None = None  # This is the node that could read a run of such steps at once.


class _Context(NamedTuple):
    lexeme: tuple[Lexeme, int] | None = None
    loop: nodes.Repeat | None = None
    brackets: tuple[Rule, ...] = ()
    calls: dict[Rule, tuple[int, int]] | None = None  # The uses within a recursion share a copy.


class Network:
    """The automaton, which is complete once the constructor returns.

    `steps` read something, `skips` read nothing, and each of `entries` begins a lexeme.
    """

    def __init__(self, root: Node, fuel: Fuel) -> None:
        self.steps: defaultdict[int, list[Step]] = defaultdict(list)
        self.skips: defaultdict[int, list[int]] = defaultdict(list)
        self.entries: set[int] = set()
        self.first_bytes = functools.cache(ranges.first_bytes)
        self._fuel, self._places = fuel, itertools.count(END + 1)
        self._waiting = [(root, START, END, _Context())]
        while self._waiting:
            fuel.spend(3)
            self._add(*self._waiting.pop())

    def _add(self, node: Node, start: int, end: int, context: _Context) -> None:
        """Join two places. Other nodes share them, so nothing may lead back to `start`."""
        if isinstance(node, nodes.Literal):
            self._fuel.spend(len(node.text))
            for code in map(ord, node.text):
                after = next(self._places)
                self.steps[start].append(Step(((code, code),), after, context.lexeme))
                start = after
            self.skips[start].append(end)
        elif isinstance(node, nodes.Characters):
            loop = context.loop if context.loop and context.loop.loop is node else None
            self.steps[start].append(Step(node.ranges, end, context.lexeme, loop))
        elif isinstance(node, Tokens):
            self.steps[start].append(Step(node, end))
        elif isinstance(node, nodes.Choice):
            inner = context if context.loop and context.loop.part is node else _plain(context)
            self._waiting += ((each, start, end, inner) for each in node.options)
        elif isinstance(node, nodes.Sequence):
            places = [start, *(next(self._places) for _ in node.parts[1:]), end]
            for part, pair in zip(node.parts, itertools.pairwise(places), strict=True):
                self._waiting.append((part, *pair, _plain(context)))
        elif isinstance(node, nodes.Repeat):
            self._add_repeat(node, start, end, context)
        elif isinstance(node, nodes.Text):
            self._add_text(node, start, end, _plain(context))
        elif isinstance(node, Rule):
            self._add_rule(node, start, end, _plain(context))
        elif isinstance(node, Lexeme) and node.replacement:
            self._waiting.append((node.replacement, start, end, _plain(context)))
        elif isinstance(node, Lexeme):
            self.entries.add(entry := next(self._places))
            self.skips[start].append(entry)
            self._waiting.append((node.shape, entry, end, _Context(lexeme=(node, entry))))

    def _add_repeat(self, node: nodes.Repeat, start: int, end: int, context: _Context) -> None:
        before, after = next(self._places), next(self._places)
        self.skips[start] += [before] if node.least else [before, end]
        self.skips[after].append(end)
        self._waiting.append((node.part, before, after, context._replace(loop=node)))
        if node.most != 1:
            self._waiting.append((node.separator, after, before, _plain(context)))

    def _add_text(self, node: nodes.Text, start: int, end: int, context: _Context) -> None:
        places: defaultdict[int | str, int] = defaultdict(self._places.__next__)
        for state, members, target in scanner.moves(node, self._fuel):
            loop = node if state == target == 0 else None
            self.steps[places[state]].append(Step(members, places[target], context.lexeme, loop))
        self.skips[start].append(places[0])
        for key, place in places.items():
            if isinstance(key, str):
                after = places[0] if node.loops else end
                self._waiting.append((node.branches[key], place, after, context))
            else:
                self.skips[place].append(end)

    def _add_rule(self, node: Rule, start: int, end: int, context: _Context) -> None:
        if node.is_bracketed:  # The first levels show all that can meet. Sharing would show more.
            around = context.brackets
            self._fuel.spend(len(around))
            is_repeated = node in around and len(set(around)) < len(around)
            if not is_repeated and not (around and around[-1].is_uniform):
                inner = context._replace(brackets=(*around, node))
                self._waiting.append((node.body, start, end, inner))
        elif node.is_recursive:
            calls = context.calls or {}
            if node not in calls:
                calls[node] = next(self._places), next(self._places)
                self._waiting.append((node.body, *calls[node], context._replace(calls=calls)))
            self.skips[start].append(calls[node][0])
            self.skips[calls[node][1]].append(end)
        else:
            self._waiting.append((node.body, start, end, context))


def _plain(context: _Context) -> _Context:
    return context._replace(loop=None) if context.loop else context
