"""The nodes of a grammar's tree. They are compared by identity, and may be shared."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .. import lark
from . import ranges
from .ranges import Ranges


class Node:
    @property
    def children(self) -> Iterable["Node"]:
        return ()


@dataclass(eq=False)
class Literal(Node):
    text: str


@dataclass(eq=False)
class Characters(Node):
    """One character. If `source` gives the set in Lark, then `ranges` need only cover it."""

    ranges: Ranges
    source: str | None = None


@dataclass(eq=False)
class Tokens(Node):
    """One token, whatever its text."""

    ids: frozenset[int]
    is_negated: bool = False


@dataclass(eq=False)
class Sequence(Node):
    parts: list[Node]

    @property
    def children(self) -> Iterable[Node]:
        return self.parts


@dataclass(eq=False)
class Choice(Node):
    options: list[Node]

    @property
    def children(self) -> Iterable[Node]:
        return self.options


EMPTY, NEVER = Literal(""), Choice([])


@dataclass(eq=False)
class Repeat(Node):
    part: Node
    least: int
    most: int | None
    separator: Node = EMPTY

    @property
    def children(self) -> Iterable[Node]:
        return self.part, self.separator

    @functools.cached_property
    def loop(self) -> Characters | None:
        """Return the characters of which a run of any length may stand for one part."""
        if self.least > 1 or self.most is not None or self.separator is not EMPTY:
            return None
        options = self.part.options if isinstance(self.part, Choice) else [self.part]
        sets = (each for each in options if isinstance(each, Characters) and not each.source)
        return max(sets, key=lambda each: sum(b - a for a, b in each.ranges), default=None)


@dataclass(eq=False)
class Text(Node):
    """Free text without `excludes`. A trigger in it must be followed by its branch.

    After a branch the text goes on only if it `loops`.
    """

    excludes: tuple[str, ...] = ()
    branches: Mapping[str, Node] = field(default_factory=dict)
    loops: bool = False

    @property
    def children(self) -> Iterable[Node]:
        return self.branches.values()


@dataclass(eq=False)
class Rule(Node):
    """A node that may contain itself.

    If it `is_bracketed`, its levels after the second look alike. If it `is_uniform`, it stands for
    any object or any array, and all within it looks like the first level.
    """

    body: Node = NEVER
    is_recursive: bool = False
    is_bracketed: bool = False
    is_uniform: bool = False

    @property
    def children(self) -> Iterable[Node]:
        return (self.body,)


@dataclass(eq=False)
class Lexeme(Node):
    """Text that llguidance reads greedily, from the Lark in `source`.

    `shape` covers that text, though one character may stand for a value that shows its own end.
    Lexemes of one `family` that begin together also end together, so they are not rivals.
    One that has a rival is replaced by its `fallback`, and else is refused under its `name`.
    """

    source: str
    shape: Node
    name: str
    family: str | None = None
    fallback: Callable[[], Node] | None = None
    may_prevail: bool = False  # It may shut out a rival that begins like it.
    is_open: bool = False  # It may take the fixed text after it as its end.
    literals: tuple[str, ...] = ()  # These fixed strings in it may be special tokens.
    replacement: Node | None = None

    @property
    def children(self) -> Iterable[Node]:
        return (self.replacement,) if self.replacement else ()


ANY_CHARACTER = Characters(ranges.ALL)


def characters(members: Ranges) -> Node:
    return Characters(members) if members else NEVER


def exact_lexeme(source: str, tree: Node) -> Lexeme:
    return Lexeme(source, tree, "a pattern", fallback=lambda: tree, is_open=True)


def sequence(*parts: Node | str) -> Node:
    kept: list[Node] = []
    for part in (Literal(each) if isinstance(each, str) else each for each in parts):
        if part is NEVER:
            return NEVER
        if not isinstance(part, Literal) or part.text:
            joined = _joined(kept[-1], part) if kept else None
            kept[len(kept) - bool(joined) :] = [joined or part]
    return Sequence(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def _joined(lexeme: Node, end: Node) -> Node | None:
    """Put the fixed text after a lexeme into it, so that it cannot run on into that text."""
    options = end.options if isinstance(end, Choice) else [end]
    ends = [each.text for each in options if isinstance(each, Literal)]
    if not isinstance(lexeme, Lexeme) or not lexeme.is_open or len(ends) < len(options):
        return None
    source = f"({lexeme.source}) ({' | '.join(map(lark.string, ends))})"
    fallback = (lambda: Sequence([lexeme, end])) if lexeme.fallback else None
    shape = Sequence([lexeme.shape, end])
    return Lexeme(source, shape, lexeme.name, fallback=fallback, literals=tuple(ends))


def choice(options: Iterable[Node]) -> Node:
    kept = [each for each in options if each is not NEVER]
    return Choice(kept) if len(kept) > 1 else kept[0] if kept else NEVER


def repeat(part: Node, least: int = 0, most: int | None = None, separator: Node = EMPTY) -> Node:
    if most is not None and most < least:
        return NEVER
    if part is NEVER or most == 0:
        return NEVER if least else EMPTY
    return Repeat(part, least, most, separator)


def optional(part: Node) -> Node:
    return repeat(part, 0, 1)


def free_text(excludes: Iterable[str], most: int | None = None) -> Node:
    """Return text of up to `most` characters."""
    text = Text(tuple(excludes))
    if most is None:
        return text
    if not text.excludes:
        return exact_lexeme(f"/(?s:.{{0,{most}}})/", repeat(ANY_CHARACTER, 0, most))
    source = f"/(?s:.{{0,{most}}})/ & {lacking(text.excludes)}"
    return Lexeme(source, text, "text with max_chars", is_open=True)


def lacking(texts: Iterable[str]) -> str:
    """Return the lexeme of all the text that contains none of these."""
    either = "|".join("".join(f"\\x{{{ord(each):x}}}" for each in text) for text in texts)
    return f"~/(?s:.*({either}).*)/"


def walk(root: Node) -> Iterator[Node]:
    """Yield each node once. A chain of rules can be too long for recursion."""
    seen, waiting = {root}, [root]
    while waiting:
        yield (node := waiting.pop())
        for child in node.children:
            if child not in seen:
                seen.add(child)
                waiting.append(child)


def literals(root: Node) -> Iterator[str]:
    """Yield the fixed strings. A trigger and the text after it may spell one token together."""
    for node in walk(root):
        if isinstance(node, Literal):
            yield node.text
        elif isinstance(node, Lexeme):
            yield from node.literals
        elif isinstance(node, Text):
            for trigger, branch in node.branches.items():
                yield from (trigger + each for each in _openings(branch))


def _openings(node: Node, depth: int = 4) -> Iterator[str]:
    yield node.text if isinstance(node, Literal) else ""
    if depth and isinstance(node, Sequence | Choice | Rule):
        for child in node.parts[:1] if isinstance(node, Sequence) else node.children:
            yield from _openings(child, depth - 1)


def widest_choice(root: Node) -> int:
    """Measure the widest choice that can be reached once the output has begun."""
    most, waiting = 1, [(root, True)]
    seen = set(waiting)
    while waiting:
        node, is_first = waiting.pop()
        if isinstance(node, Choice) and not is_first:
            most = max(most, len(node.options))
        for at, child in enumerate(node.children):
            is_later = isinstance(node, Text) or (isinstance(node, Sequence) and at > 0)
            if (item := (child, is_first and not is_later)) not in seen:
                seen.add(item)
                waiting.append(item)
    return most
