"""Writes terms as a schema that leaves llguidance nothing to combine, and has no dead end."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from . import arrays, numbers, objects
from .drafts import Draft
from .shapes import Shape, Shapes, conjunction
from .terms import TYPES, Origin, Term, Terms, Unenforceable, Unservable, of_kind
from .work import spend

_MOST_SUBSCHEMAS = 50_000
_INLINE_DEPTH = 16  # llguidance reads JSON of limited depth, so deeper parts become definitions.


class Writer:
    """Writes one schema once. Each conjunction of terms that the root leads to is a subschema."""

    def __init__(self, root: Term) -> None:
        self._root, self._shapes = conjunction(root), Shapes()
        self._drafts: dict[Terms, list[Draft]] = {}
        self._dropped: dict[Terms, Origin] = {}  # A case of these was left out as unenforceable.
        self._live: dict[Terms, list[Draft]] = {}  # These have a value, and so do their drafts.
        self._uses: Counter[Terms] = Counter()
        self._names: dict[Terms, str] = {}
        self._unwritten: list[Terms] = []

    def write(self) -> dict[str, Any]:
        self._draft_all()
        self._find_live()
        if self._root not in self._live:
            self._refuse_if_dropped(self._root)
            raise Unservable("Unsatisfiable schema: no value that can be written fits it")
        self._uses[self._root] += 1
        for drafts in self._live.values():
            self._uses.update(each for draft in drafts for each in _subschemas(draft.schema))
        root = self._filled(self._root, 0)
        # The list grows on the way.
        definitions = {self._names[each]: self._written(each, 0) for each in self._unwritten}
        return ({} if root is True else root) | ({"$defs": definitions} if definitions else {})

    def _draft_all(self) -> None:
        waiting = [self._root]
        while waiting:
            if (terms := waiting.pop()) in self._drafts:
                continue
            drafts = self._drafts[terms] = []
            for shape in self._shapes.of(terms):
                drafts += self._drafts_of(terms, shape)
            waiting += (each for draft in drafts for each in _subschemas(draft.schema))
            if len(self._drafts) > _MOST_SUBSCHEMAS:
                raise Unservable(f"makes over {_MOST_SUBSCHEMAS} subschemas by combining")

    def _drafts_of(self, terms: Terms, shape: Shape) -> Iterator[Draft]:
        strings = self._shapes.strings
        for type in filter(shape.types.__contains__, TYPES):
            spend(5)
            atoms = shape.about(type)
            if vague := of_kind(atoms, "unenforceable"):
                self._dropped.setdefault(terms, vague[0].origin)
            elif (values := self._shapes.values(atoms, type)) is not None:
                if type == "number" and not all(map(numbers.is_exact, values)):
                    origin = of_kind(atoms, "values")[0].origin
                    raise Unenforceable(origin, "an integer beyond 2^53 would be rounded")
                opaque = tuple(filter(strings.is_opaque, atoms))
                yield Draft({"enum": values} | ((opaque and strings.schema(opaque)) or {}))
            elif type == "number":
                yield from map(Draft, numbers.schemas(atoms))
            elif type == "string":
                yield from map(Draft, filter(None, [strings.schema(atoms)]))
            else:
                yield from (arrays if type == "array" else objects).drafts(self._shapes, atoms)

    def _find_live(self) -> None:
        """Start from the drafts that need nothing, so that endless recursion never comes alive."""
        waiting: defaultdict[Terms, list[tuple[Terms, set[Terms]]]] = defaultdict(list)
        found = []
        for terms, drafts in self._drafts.items():
            # To leave only null of an optional value would be no answer.
            if terms in self._dropped and all(each.schema == {"enum": [None]} for each in drafts):
                continue
            for needs in (set(draft.needs) for draft in drafts):
                found += [] if needs else [terms]
                for need in needs:
                    waiting[need].append((terms, needs))
        for terms in found:  # The list grows on the way.
            for parent, needs in waiting.pop(terms, ()):
                needs.remove(terms)
                found += [] if needs else [parent]
        live = dict.fromkeys(found)
        for terms in live:
            self._live[terms] = [d for d in self._drafts[terms] if all(n in live for n in d.needs)]

    def _refuse_if_dropped(self, dead: Terms) -> None:
        """Refuse a subschema that has values, but none that we can write."""
        causes, seen = [dead], {dead}
        for terms in causes:  # The list grows on the way.
            spend()
            if terms in self._dropped:
                raise Unenforceable(self._dropped[terms], "no grammar can rule out just that")
            needs = (need for draft in self._drafts[terms] for need in draft.needs)
            causes += (new := [n for n in needs if n not in self._live and n not in seen])
            seen.update(new)

    def _filled(self, value: Any, depth: int) -> Any:
        """Copy a part of a draft, with a schema in the place of each tuple of terms."""
        if isinstance(value, list):
            return [self._filled(each, depth) for each in value]
        if isinstance(value, dict):
            return {key: self._filled(each, depth) for key, each in value.items()}
        if not isinstance(value, tuple):
            return value
        if value not in self._live:
            self._refuse_if_dropped(value)
            return False
        if not value:
            return True
        if self._uses[value] == 1 and depth < _INLINE_DEPTH:
            return self._written(value, depth + 1)
        if value not in self._names:
            self._names[value] = f"d{len(self._names)}"
            self._unwritten.append(value)
        return {"$ref": f"#/$defs/{self._names[value]}"}

    def _written(self, terms: Terms, depth: int) -> dict[str, Any]:
        cases = [_as_constant(self._filled(draft.schema, depth)) for draft in self._live[terms]]
        values = [value for case in cases if case.keys() == {"enum"} for value in case["enum"]]
        cases = [case for case in cases if case.keys() != {"enum"}]
        cases += [{"enum": _distinct(values)}] if values else []
        cases = _distinct(cases) if len(cases) > 1 else cases
        return {"anyOf": cases} if len(cases) > 1 else dict(cases[0])


def _as_constant(schema: dict[str, Any]) -> dict[str, Any]:
    """Put an array or object that has just one value back together."""
    members = schema.get("properties") or dict(enumerate(schema.get("prefixItems", ())))
    is_closed = schema.get("items", schema.get("additionalProperties")) is False
    is_full = schema.get("minItems", len(schema.get("required", ()))) == len(members)
    if not (members and is_closed and is_full) or "patternProperties" in schema:
        return schema
    for each in members.values():
        if not isinstance(each, dict) or each.keys() != {"enum"} or len(each["enum"]) > 1:
            return schema
    value = {key: each["enum"][0] for key, each in members.items()}
    return {"enum": [value if "properties" in schema else list(value.values())]}


def _distinct(values: list[Any]) -> list[Any]:
    return list({json.dumps(value): value for value in values}.values())


def _subschemas(schema: dict[str, Any]) -> Iterator[Terms]:
    yield from schema.get("prefixItems", ())
    for key in ("properties", "patternProperties"):
        yield from schema.get(key, {}).values()
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), tuple):
            yield schema[key]
