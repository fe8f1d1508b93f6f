"""What a shape's atoms say about a string."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from . import languages, patterns
from .automata import Automaton
from .formats import BUILT_IN, FORMATS
from .languages import Language
from .patterns import PatternError
from .terms import Origin, Term, Terms, Unenforceable, of_kind, size_limits

_ESCAPE_OR_CLASS = re.compile(r"\\[pPxu]\{[\w=:^ -]*\}|\\[^1-9bBk]|\[(?:\\.|[^\]\\])*\]?", re.S)
_FLAGS, _OPENING = re.compile(r"\(\?[a-zA-Z-]+\)"), re.compile(r"\(\?([a-zA-Z-]*:|P?<\w+>)")
# llguidance lacks look-arounds, back-references, word boundaries, inner anchors and bare braces.
_BEYOND_LLGUIDANCE = re.compile(r"\(\?<?[=!]|\\|[^|(]\({0,9}\^|\$\){0,9}[^|)]|\{(?![0-9])")


@contextlib.contextmanager
def blaming(origin: Origin) -> Iterator[None]:
    try:
        yield
    except PatternError as error:
        raise Unenforceable(origin, str(error)) from None


def is_plain(pattern: str) -> bool:
    """Tell whether llguidance can take a pattern as it is."""
    bare = _OPENING.sub("(", _FLAGS.sub("", _ESCAPE_OR_CLASS.sub("x", pattern)))
    return not _BEYOND_LLGUIDANCE.search(bare) and bare.count("(") == bare.count(")")


class Strings:
    """The string logic of one preparation, which parses each pattern once."""

    def __init__(self) -> None:
        self._parsed: dict[str, Language] = {}

    def found(self, pattern: str) -> Language:
        if pattern not in self._parsed:
            self._parsed[pattern] = languages.starting_with(patterns.parse(pattern))
        return self._parsed[pattern]

    def matches(self, pattern: str, text: str, origin: Origin) -> bool:
        with blaming(origin):
            return languages.holds(self.found(pattern), text)

    def allows(self, atoms: Terms, text: str) -> bool:
        """Check a given string against all but formats, and patterns that only llguidance reads."""
        least, most = size_limits(atoms)
        return least <= len(text) <= most and all(
            self.matches(atom.args[0], text, atom.origin) == (atom.kind == "pattern")
            for atom in of_kind(atoms, "pattern", "not_pattern")
            if not self.is_opaque(atom)
        )

    def is_opaque(self, atom: Term) -> bool:
        """Tell whether only llguidance can check a given string against this atom."""
        if atom.kind == "pattern" and is_plain(atom.args[0]):
            try:
                self.found(atom.args[0])
            except PatternError:
                return True
        return atom.kind == "format"

    def language(self, atoms: Terms) -> Language:
        parts = []
        for atom in atoms:
            with blaming(atom.origin):
                parts.append(self._language_of(atom))
        return languages.both(parts)

    def _language_of(self, atom: Term) -> Language:
        value = atom.args[0]
        if atom.kind in ("least", "most"):
            long = languages.starting_with(patterns.anything(value + (atom.kind == "most")))
            return long if atom.kind == "least" else languages.opposite(long)
        if atom.kind.endswith("values"):
            language = one_of([each for each in value.values() if isinstance(each, str)])
        else:
            language = self.found(FORMATS[value] if atom.kind == "format" else value)
        return languages.opposite(language) if atom.kind.startswith("not_") else language

    def schema(self, atoms: Terms) -> dict[str, Any] | None:
        """Write the atoms for llguidance. Return None if they plainly leave no string."""
        least, most = size_limits(atoms)
        parts: list[dict[str, Any]] = []
        hard = []
        for atom in of_kind(atoms, "pattern", "format", "not_pattern", "not_values"):
            value = atom.args[0]
            if atom.kind == "format":
                parts.append(
                    {"format": value} if value in BUILT_IN else {"pattern": FORMATS[value]}
                )
            elif atom.kind == "pattern" and is_plain(value):
                parts.append({"pattern": value})
            else:
                hard.append(atom)
        if hard:
            with blaming(hard[0].origin):
                pattern = Automaton([self.language(tuple(hard))]).pattern(bool)
            if pattern is None:
                return None
            parts.append({"pattern": pattern})
        schema: dict[str, Any] = {"type": "string"} | ({"minLength": least} if least else {})
        schema |= {"maxLength": most} if of_kind(atoms, "most") else {}
        return schema | ({"allOf": parts} if len(parts) > 1 else parts[0] if parts else {})


def one_of(texts: list[str]) -> Language:
    return languages.either(languages.starting_with(patterns.literal(text)) for text in texts)
