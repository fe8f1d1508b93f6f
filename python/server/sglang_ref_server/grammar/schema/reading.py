"""Reads a schema of any draft from 4 on into terms. Unknown keywords only annotate."""

import math
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from .formats import FORMATS
from .references import References, below
from .terms import (
    FALSE,
    TRUE,
    TYPES,
    Origin,
    SchemaError,
    Selection,
    Term,
    Unenforceable,
    key_of,
    type_of,
)
from .work import spend

_SIZES = {
    f"{end}{what}": (kind, type)
    for end, kind in (("min", "least"), ("max", "most"))
    for what, type in (("Length", "string"), ("Items", "array"), ("Properties", "object"))
}
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_TYPE_OF_KEYWORD = {key: (type,) for key, (_, type) in _SIZES.items()} | {
    key: types
    for types, keys in {
        ("number", "integer"): (*_BOUNDS, *_BOUNDS.values(), "multipleOf"),
        ("string",): ("pattern",),
        ("array",): ("items", "prefixItems", "additionalItems", "uniqueItems"),
        ("object",): ("required", "properties", "patternProperties", "additionalProperties"),
    }.items()
    for key in keys
}


def _is_number(value: Any) -> bool:
    return type_of(value) == "number" and abs(value) <= sys.float_info.max


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_types(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _is_names(names) and set(names) <= {*TYPES, "integer"}


_FORMS: list[tuple[Container[str], str, Callable[[Any], bool]]] = [
    (("type",), f"one of {', '.join(TYPES)} and integer, or a list of those", _is_types),
    (("required",), "a list of strings", _is_names),
    (("pattern", "$ref"), "a string", lambda value: isinstance(value, str)),
    (("uniqueItems",), "true or false", lambda value: isinstance(value, bool)),
    (_BOUNDS, "a number", _is_number),
    (_BOUNDS.values(), "a number", lambda value: _is_number(value) or isinstance(value, bool)),
    (("multipleOf",), "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        (*_SIZES, "minContains", "maxContains"),
        "a whole number that is not negative",
        lambda value: _is_number(value) and value >= 0 and value % 1 == 0,
    ),
    (
        ("enum", "allOf", "anyOf", "oneOf", "prefixItems"),
        "a list",
        lambda value: isinstance(value, list),
    ),
    (
        ("properties", "patternProperties", *_DEPENDENCIES),
        "an object",
        lambda value: isinstance(value, dict),
    ),
]


def _applies(key: str, schema: dict[str, Any]) -> bool:
    """A keyword for a type that the schema rules out says nothing, even if it is malformed."""
    types = schema.get("type")
    if not _is_types(types) or key not in _TYPE_OF_KEYWORD:
        return True
    return any(
        each in _TYPE_OF_KEYWORD[key]
        for each in ([types] if isinstance(types, str) else types or ())
    )


class Reader:
    """Reads one schema once, and only the definitions that it uses.

    It passes over each keyword that `skips` picks, and lists those in `skipped`. `added` has the
    keywords that closing put in, each with its schema's `id`.
    """

    def __init__(
        self, root: Any, added: Container[tuple[int, str]], skips: Callable[[Origin], bool]
    ) -> None:
        self._root, self._added, self._skips = root, added, skips
        self._references = References(root)
        self._terms: dict[int, Term] = {}
        self._unread: list[tuple[Term, Any, str]] = []
        self.skipped: list[Origin] = []

    def read(self) -> Term:
        root = self._schema(self._root, "#")
        for reference, target, place in self._unread:  # The list grows on the way.
            reference.args = (self._schema(target, place),)
        return root

    def _schema(self, schema: Any, place: str) -> Term:
        if isinstance(schema, bool):
            return TRUE if schema else FALSE
        if not isinstance(schema, dict):
            raise SchemaError(f"{Origin('the schema', place)} must be an object, true or false")
        if id(schema) not in self._terms:
            spend(1 + len(schema))
            for key, value in schema.items():
                for keys, form, fits in _FORMS:
                    if key in keys and not fits(value) and _applies(key, schema):
                        raise SchemaError(f"{Origin(key, place)} must be {form}")
            self._terms[id(schema)] = self._keywords(schema, place)
        return self._terms[id(schema)]

    def _keywords(self, schema: dict[str, Any], place: str) -> Term:
        parts: list[Term] = []
        # These two rule out most cases, so they go first. The rest keep the properties' order.
        for key in sorted(schema, key=lambda key: key not in ("type", "required")):
            if not _applies(key, schema):
                continue
            if not self._skips(origin := Origin(key, place)):
                for part in self._keyword(schema, origin):
                    part.is_narrowing |= (id(schema), key) in self._added
                    parts.append(part)
                continue
            self.skipped.append(origin)
            if key == "oneOf":
                parts.append(Term("any", self._each(schema[key], f"{place}/{key}"), origin))
        term = parts[0] if len(parts) == 1 else Term("all", tuple(parts)) if parts else TRUE
        for key, type in (("unevaluatedProperties", "object"), ("unevaluatedItems", "array")):
            if key in schema and not self._skips(origin := Origin(key, place)):
                rest = self._schema(schema[key], f"{place}/{key}")
                term = Term("unevaluated", (term, type, rest), origin)
        return term

    def _each(self, schemas: list[Any], place: str) -> tuple[Term, ...]:
        return tuple([self._schema(each, f"{place}/{at}") for at, each in enumerate(schemas)])

    def _keyword(self, schema: dict[str, Any], origin: Origin) -> Iterator[Term]:
        key, place = origin
        value, inside = schema[key], f"{place}/{key}"
        if key in ("allOf", "anyOf", "oneOf"):
            yield Term(key[:3], self._each(value, inside), origin)
        elif key == "not":
            yield self._schema(value, inside).opposite(origin)
        elif key == "if":
            test, then, otherwise = (
                self._schema(schema.get(each, True), f"{place}/{each}")
                for each in ("if", "then", "else")
            )
            cases = Term("all", (test, then)), Term("all", (test.opposite(origin), otherwise))
            yield Term("any", cases, origin)
        elif key == "$ref":
            if (found := self._references.find(schema)) is None:
                raise SchemaError(f"{origin} names {value[:200]!r}, which is not in the schema")
            self._unread.append((reference := Term("ref", (), origin), *found))
            yield reference
        elif key in ("$dynamicRef", "$recursiveRef"):
            raise Unenforceable(origin, "only $ref is followed")
        else:
            yield from _plain(schema, origin)
            yield from self._array(schema, origin)
            yield from self._object(schema, origin)

    def _array(self, schema: dict[str, Any], origin: Origin) -> Iterator[Term]:
        key, place = origin
        value, inside = schema[key], f"{place}/{key}"
        if key in ("prefixItems", "items") and isinstance(value, list):
            for at, term in enumerate(self._each(value, inside)):
                yield Term("item", (at, term), origin, "array")
        elif key == "items" or (key == "additionalItems" and isinstance(schema.get("items"), list)):
            start = len(schema.get("prefixItems" if key == "items" else "items", ()))
            yield Term("items", (start, self._schema(value, inside)), origin, "array")
        elif key == "contains":
            counts = int(schema.get("minContains", 1)), schema.get("maxContains", math.inf)
            yield Term("contains", (0, self._schema(value, inside), *counts), origin, "array")
        elif key == "uniqueItems" and value:
            yield Term("unique", (), origin, "array")

    def _object(self, schema: dict[str, Any], origin: Origin) -> Iterator[Term]:
        key, place = origin
        value, inside = schema[key], f"{place}/{key}"

        def atom(kind: str, *args: Any) -> Term:
            return Term(kind, args, origin, "object")

        if key == "required":
            yield atom("required", *value)
        elif key == "properties":
            yield atom(
                key, {name: self._schema(value[name], below(inside, name)) for name in value}
            )
        elif key == "patternProperties":
            for text, each in value.items():
                yield atom("members", Selection(text), self._schema(each, below(inside, text)))
        elif key == "additionalProperties":
            names = frozenset(schema.get("properties", ()))
            is_skipped = self._skips(Origin("patternProperties", place))
            patterns = tuple(schema.get("patternProperties", ()))
            if not (is_skipped and patterns):  # Otherwise nothing says which names are additional.
                yield atom("members", Selection(None, names, patterns), self._schema(value, inside))
        elif key == "propertyNames":
            yield atom("names", self._schema(value, inside))
        elif key in _DEPENDENCIES:
            for name, each in value.items():
                is_list = _is_names(each)
                then = (
                    atom("required", *each) if is_list else self._schema(each, below(inside, name))
                )
                present = (Term("types", ({"object"},)), atom("required", name), then)
                yield Term("any", (atom("properties", {name: FALSE}), Term("all", present)), origin)


def _plain(schema: dict[str, Any], origin: Origin) -> Iterator[Term]:
    """Read a keyword that holds no schema."""
    key, value = origin.keyword, schema[origin.keyword]
    if key == "type":
        names = {value} if isinstance(value, str) else set(value)
        yield Term("types", ({"number" if each == "integer" else each for each in names},), origin)
        if "integer" in names and "number" not in names:
            yield Term("multiple", (1,), origin, "number")
    elif key in ("const", "enum"):
        yield _one_of_values([value] if key == "const" else value, origin)
    elif key in _SIZES:
        yield Term(_SIZES[key][0], (int(value),), origin, _SIZES[key][1])
    elif key in _BOUNDS:  # Draft 4 makes a bound exclusive with a flag beside it.
        yield Term(key, (value, schema.get(_BOUNDS[key]) is True), origin, "number")
    elif key in _BOUNDS.values() and not isinstance(value, bool):
        yield Term(key.removeprefix("exclusive").lower(), (value, True), origin, "number")
    elif key == "multipleOf":
        yield Term("multiple", (value,), origin, "number")
    elif key == "pattern" or (key == "format" and isinstance(value, str) and value in FORMATS):
        yield Term(key, (value,), origin, "string")


def _one_of_values(values: list[Any], origin: Origin) -> Term:
    spend(len(values))
    cases = [_container(each, origin) for each in values if isinstance(each, list | dict)]
    scalars = {key_of(each): each for each in values if not isinstance(each, list | dict)}
    if any(isinstance(each, float) and math.isinf(each) for each in scalars.values()):
        raise SchemaError(f"{origin} has a number that is too large")
    if scalars:
        cases.append(Term("values", (scalars,), origin))
    return cases[0] if len(cases) == 1 else Term("any", tuple(cases), origin)


def _container(value: list[Any] | dict[str, Any], origin: Origin) -> Term:
    """Describe an array or object member by member, so that other keywords combine with it."""
    atoms: list[tuple[Any, ...]]
    if isinstance(value, list):
        atoms = [("item", at, _one_of_values([each], origin)) for at, each in enumerate(value)]
        atoms += [("least", len(value)), ("most", len(value))]
    else:
        members = {name: _one_of_values([each], origin) for name, each in value.items()}
        others = Selection(None, frozenset(value))
        atoms = [("required", *value), ("properties", members), ("members", others, FALSE)]
    type = type_of(value)
    parts = (Term(each[0], each[1:], origin, type, is_evaluating=False) for each in atoms)
    return Term("all", (Term("types", ({type},)), *parts))
