"""A schema's values as JSON, or in Gemma's variant of it."""

import functools
import json
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from .. import lark
from ..tree import nodes, patterns, ranges
from ..tree.fuel import Fuel
from ..tree.nodes import NEVER, Node
from ..tree.ranges import Ranges
from . import members, strings
from .branches import Branch, Schema, is_plain

WHITESPACE = ranges.of(" \t\n\r")
NAME_START = ranges.without(ranges.WORD, ranges.DIGITS)
_MOST_SPACES = 24  # A small model might otherwise never stop writing whitespace.
PATTERNS = {
    "integer": "0|-?[1-9][0-9]*",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false",
    "null": "null",
}
_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
_OPENINGS = {"string": '"', "boolean": "tf", "null": "n", "array": "[", "object": "{"}
_OPENINGS |= dict.fromkeys(("integer", "number"), "-0123456789")


class Options(NamedTuple):
    any_order: bool
    most_spaces: int | None
    excludes: tuple[str, ...]


def openings(kinds: Collection[str]) -> Ranges:
    return ranges.of("".join(_OPENINGS[kind] for kind in kinds))


class Json:
    """Writes the values of one schema. llguidance writes them itself wherever it can."""

    def __init__(self, schema: Schema, options: Options, fuel: Fuel) -> None:
        self.schema, self.options, self.fuel = schema, options, fuel
        most = _MOST_SPACES if options.most_spaces is None else options.most_spaces
        self.space = nodes.repeat(nodes.Characters(WHITESPACE), 0, most)
        self.space_source = f"/{ranges.pattern(WHITESPACE)}{{0,{most}}}/"
        self._comma = nodes.sequence(self.space, ",", self.space)
        self._containers: dict[Hashable, Node] = {}
        self._lexemes: dict[str, Node] = {}

    @property
    def _is_standard(self) -> bool:
        return not self.options.any_order and not self.options.excludes

    def whole(self) -> Node:
        branches = self.schema.branches(self.schema.root)
        if not self._is_standard:
            return self._spelled(branches)
        kinds = {each["type"] for each in branches}
        return self._lexeme(self.schema.root, kinds, lambda: self._spelled(branches))

    def value(self, branches: list[Branch]) -> Node:
        if self._is_standard and not all(map(_is_scalar_literal, branches)):
            return self._delegated(branches, lambda: self._spelled(branches))
        return self._spelled(branches)

    def container(self, branch: Branch, write: Callable[[Branch], Node]) -> Node:
        """Write an object or array once, since it may contain itself."""
        key = write, json.dumps(branch)
        self.fuel.spend(10 + len(key[1]) // 16)
        if key not in self._containers:
            rule = self._containers[key] = nodes.Rule(
                is_bracketed=True, is_uniform=is_plain(branch)
            )
            rule.body = write(branch)
            if rule.body is NEVER:
                self._containers[key] = NEVER
        return self._containers[key]

    def other_name(self, branch: Branch, first: Ranges, later: Ranges) -> Node:
        """Return the unlisted names. They lack a character of each excluded string."""
        barred = ranges.of(max(each, key=lambda one: not one.isalnum()) for each in self._excludes)
        taken = branch.get("properties", {})
        self.fuel.spend(20 * sum(map(len, taken)))
        return members.other_name(taken, *(ranges.without(each, barred) for each in (first, later)))

    def may_write(self, text: str) -> bool:
        self.fuel.spend(len(self._excludes) // 8)
        return not any(each in text for each in self._excludes)

    @property
    def _excludes(self) -> tuple[str, ...]:
        return self.options.excludes

    def _spelled(self, branches: list[Branch]) -> Node:
        texts = [each for each in branches if each["type"] == "string"]
        scalars = [each for each in branches if each["type"] in PATTERNS]
        options = [self._strings(texts)] if texts else []
        if all(map(is_plain, scalars)):
            options += map(_scalar, scalars)
        else:
            options.append(self._delegated(scalars))
        for each in branches:
            if each["type"] in ("array", "object"):
                options.append(self.container(each, self._bracketed))
        return nodes.choice(options)

    def _strings(self, branches: list[Branch]) -> Node:
        if {"type": "string"} in branches and not self._excludes:
            return patterns.read(f'"{_CHARACTER}*"')
        branches = [each for each in branches if self.may_write(_escaped(each.get("const", "")))]
        if all("const" in each for each in branches):
            return nodes.choice(map(_scalar, branches))
        # As in xgrammar, a pattern or a format alone decides its string.
        free = [each for each in branches if each.keys() <= {"type", "minLength", "maxLength"}]
        free = free if self._excludes else []
        options = [self._delegated([each for each in branches if each not in free])]
        for each in free:
            text = f"/{lark.regex(_CHARACTER)[1:-1]}{strings.lengths(each)}/"
            source = f'"\\"" ({text} & {nodes.lacking(self._excludes)}) "\\""'
            options.append(
                nodes.Lexeme(source, nodes.Literal('"'), "a string", "json", may_prevail=True)
            )
        return nodes.choice(options)

    def _name(self, name: str | None, branch: Branch) -> Node:
        if name is None:
            other = self.other_name(branch, ranges.UNESCAPED, ranges.UNESCAPED)
            return nodes.sequence('"', other, '"')
        return nodes.Literal(f'"{_escaped(name)}"') if self.may_write(_escaped(name)) else NEVER

    def _bracketed(self, branch: Branch) -> Node:
        def item(schema: Any) -> Node:
            return self._spelled(self.schema.branches(schema))

        def member(name: str | None, schema: Any) -> Node:
            key = self._name(name, branch)
            return nodes.sequence(key, self.space, ":", self.space, item(schema))

        if branch["type"] == "array":
            brackets, (some, may_be_empty) = "[]", members.of_array(branch, item, self._comma)
        else:
            brackets, any_order = "{}", self.options.any_order
            some, may_be_empty = members.of_object(branch, member, self._comma, any_order=any_order)
        inner = nodes.sequence(some, self.space)
        inner = nodes.optional(inner) if may_be_empty else inner
        return nodes.sequence(brackets[0], self.space, inner, brackets[1])

    def _delegated(
        self, branches: list[Branch], fallback: Callable[[], Node] | None = None
    ) -> Node:
        if not branches:
            return NEVER
        schema = self.schema.alone(branches)
        key = f"{fallback is None} {json.dumps(schema)}"
        if key not in self._lexemes:
            kinds = {each["type"] for each in branches}
            self._lexemes[key] = self._lexeme(schema, kinds, fallback)
        return self._lexemes[key]

    def _lexeme(
        self, schema: dict[str, Any], kinds: Collection[str], fallback: Callable[[], Node] | None
    ) -> Node:
        if (most := self.options.most_spaces) is not None:
            spaces = f"{ranges.pattern(WHITESPACE)}{{1,{most}}}"
            settings = {"whitespace_pattern": spaces} if most else {"whitespace_flexible": False}
            schema = schema | {"x-guidance": settings}
        # Only a number does not show its own end.
        numbers = [kind for kind in kinds if kind in ("integer", "number")]
        tail = ranges.of("0123456789" + ".eE" * ("number" in numbers))
        number = nodes.characters(openings(numbers)), nodes.repeat(nodes.Characters(tail))
        closed = nodes.characters(openings(set(kinds) - set(numbers)))
        shape = nodes.choice([closed, nodes.sequence(*number)])
        # Only scalars lack a fallback. Each is a single lexeme, so it can always be finished.
        source, name = f"%json {json.dumps(schema)}", "a number with bounds"
        return nodes.Lexeme(source, shape, name, "json", fallback, may_prevail=not fallback)


class Gemma(Json):
    """Names have no quotes, and strings are raw text between two markers."""

    _QUOTE = '<|"|>'

    @property
    def _is_standard(self) -> bool:
        return False

    def _strings(self, branches: list[Branch]) -> Node:
        raw = strings.Raw(self._QUOTE, self._QUOTE, self._excludes)
        return nodes.sequence(self._QUOTE, raw.one_of(branches))

    def _name(self, name: str | None, branch: Branch) -> Node:
        if name is None:
            return self.other_name(branch, NAME_START, ranges.WORD)
        return nodes.Literal(name) if self.may_write(name) else NEVER


def _is_scalar_literal(branch: Branch) -> bool:
    return is_plain(branch) and branch["type"] in PATTERNS


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _scalar(branch: Branch) -> Node:
    if "const" in branch:
        return nodes.Literal(json.dumps(branch["const"], ensure_ascii=False))
    return _scalar_of_type(branch["type"])


@functools.cache
def _scalar_of_type(kind: str) -> Node:
    return patterns.read(PATTERNS[kind])
