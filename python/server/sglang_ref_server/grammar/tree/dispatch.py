"""Free output in which each trigger must be followed by its branch."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from ..lark import GrammarError
from . import nodes
from .nodes import Node, Tokens

T = TypeVar("T")


def on_text(pairs: Iterable[tuple[str, Node]], excludes: Iterable[str], *, loops: bool) -> Node:
    branches, barred = _branches(pairs), list(excludes)
    if "" in branches or "" in barred:
        raise GrammarError("triggers and excludes must be strings that are not empty")
    barred += (trigger for trigger, branch in branches.items() if branch is nodes.NEVER)
    possible = {trigger: each for trigger, each in branches.items() if each is not nodes.NEVER}
    return nodes.Text(tuple(barred), possible, loops)


def on_tokens(pairs: Iterable[tuple[int, Node]], excludes: Iterable[int], *, loops: bool) -> Node:
    branches = _branches(pairs)
    free = Tokens(frozenset([*excludes, *branches]), is_negated=True)
    hit = nodes.choice(
        nodes.sequence(Tokens(frozenset([token])), branch) for token, branch in branches.items()
    )
    if loops:
        return nodes.repeat(nodes.choice([free, hit]))
    return nodes.sequence(nodes.repeat(free), nodes.optional(hit))


def _branches(pairs: Iterable[tuple[T, Node]]) -> dict[T, Node]:
    options: defaultdict[T, list[Node]] = defaultdict(list)
    for trigger, branch in pairs:
        options[trigger].append(branch)
    return {trigger: nodes.choice(each) for trigger, each in options.items()}
