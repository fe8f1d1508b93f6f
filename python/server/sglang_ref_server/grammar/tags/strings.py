"""A schema's strings as raw text, which has no escapes and so must avoid the marker after it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .. import lark
from ..schema.formats import FORMATS
from ..tree import nodes, ranges
from ..tree.nodes import Node
from ..tree.ranges import Ranges
from .branches import Branch

_ESCAPE_OR_SET = re.compile(r"\\.|\[\^")
# The uses of one node share its rules, which keeps the grammar of many parameters short.
_free_text = functools.lru_cache(16)(nodes.Text)


def is_free(branch: Branch) -> bool:
    return branch == {"type": "string"}


def lengths(branch: Branch) -> str:
    return f"{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}"


class Raw(NamedTuple):
    """How strings are written: without `marker`, and then `end`, which contains it."""

    marker: str
    end: str
    excludes: tuple[str, ...]
    # Whitespace may come before the end, in Lark and as a node.
    padding: tuple[str, Node] = ('""', nodes.EMPTY)

    def one_of(
        self, branches: list[Branch], scalars: Sequence[str] = (), barred: Ranges = ()
    ) -> Node:
        """Return the strings with their end.

        A string with bounds or a pattern is a lexeme, which must have no rival. So the lexemes in
        `scalars` join it, and it does not begin with a character that is `barred`.
        """
        unwanted = (self.marker, *self.excludes)
        if any(map(is_free, branches)):
            return nodes.sequence(_free_text(unwanted), self.end)
        texts = [each["const"] for each in branches if "const" in each]
        texts = [text for text in texts if not any(each in text for each in unwanted)]
        if all("const" in each for each in branches):
            return nodes.sequence(
                nodes.choice(map(nodes.Literal, texts)), self.padding[1], self.end
            )
        options = [self._bounded(each) for each in branches if "const" not in each]
        either = " | ".join([*options, *map(lark.string, texts)])
        if barred:
            either = f"({either}) & ~/(?s:{ranges.pattern(barred)}.*)/"
        either = " | ".join([f"({either})", *scalars])
        source = f"({either}) {self.padding[0]} {lark.string(self.end)}"
        first = nodes.Characters(ranges.negated(barred))
        name = "a string with bounds or a pattern"
        return nodes.Lexeme(source, first, name, self.marker, literals=(self.end,))

    def _bounded(self, branch: Branch) -> str:
        demands = list(map(lark.string, branch.get("enum", ())))
        for part in branch.get("allOf", [branch]):
            if pattern := FORMATS.get(part.get("format")) or part.get("pattern"):
                demands.append(_searched(pattern))
        # As in xgrammar, a pattern or a format is not bound by the excludes.
        demands.append(nodes.lacking([self.marker, *(() if demands else self.excludes)]))
        return f"(/(?s:.{lengths(branch)})/ & {' & '.join(demands)})"


def _searched(pattern: str) -> str:
    """A schema's pattern need only occur in the string, but a lexeme's must be all of it."""
    bare = _ESCAPE_OR_SET.sub("", pattern)
    before, after = ("" if anchor in bare else "/(?s:.*)/" for anchor in "^$")
    return f"({before} {lark.regex(pattern)} {after})"
