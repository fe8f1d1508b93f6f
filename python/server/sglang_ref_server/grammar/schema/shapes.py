"""Multiplies terms out into shapes: cases that have only atoms, and that together say the same.

Nothing here narrows a schema, so a term with no shapes is proof that no value fits it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import numbers
from .denial import denial
from .strings import Strings
from .terms import (
    TRUE,
    TYPES,
    Origin,
    SchemaError,
    Selection,
    Term,
    Terms,
    Unservable,
    key_of,
    of_kind,
    size_limits,
    type_of,
)
from .work import spend

_MOST_SHAPES = 50_000
_PROOF_DEPTH = 4  # A proof that a shape is empty looks so many levels into its members.
_WAITING_IFS = 8
_ALL_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


class Shape(NamedTuple):
    types: frozenset[str] = frozenset(TYPES)
    atoms: Terms = ()
    # These `not` terms wait until all else is known, which mostly makes them needless.
    exclusions: Terms = ()

    def about(self, type: str) -> Terms:
        spend(len(self.atoms) / 10)
        return tuple(atom for atom in self.atoms if atom.type in (type, None))


class Shapes:
    """Finds and remembers the shapes of one schema's terms."""

    def __init__(self) -> None:
        self.strings = Strings()
        self._known: dict[Terms, list[Shape]] = {}
        self._open: list[Terms] = []

    def of(self, terms: Terms) -> list[Shape]:
        """Return the shapes of the values that fit all the terms."""
        if terms not in self._known:
            self._open.append(terms)
            shapes = self._with([Shape()], Term("all", terms), None, ())
            self._known[terms] = self._settled(shapes)
            self._open.pop()
        return self._known[terms]

    def values(self, atoms: Terms, type: str) -> list[Any] | None:
        """List the scalars of a type that fit the atoms, if the type or an atom lists them."""
        lists = [atom.args[0] for atom in of_kind(atoms, "values")]
        if not lists and type not in _ALL_VALUES:
            return None
        banned = [atom.args[0] for atom in of_kind(atoms, "not_values")]
        candidates = min(lists, key=len).values() if lists else _ALL_VALUES[type]
        spend(len(candidates) * len(atoms))
        span = numbers.span(atoms)
        return [
            value
            for value in candidates
            if type_of(value) == type
            and all(key_of(value) in each for each in lists)
            and not any(key_of(value) in each for each in banned)
            and (type != "number" or span.holds(value))
            and (type != "string" or self.strings.allows(atoms, value))
        ]

    def selects(self, atom: Term, name: str) -> bool:
        pattern, but_names, but_patterns = atom.args[0]
        return (
            name not in but_names
            and (pattern is None or self.strings.matches(pattern, name, atom.origin))
            and not any(self.strings.matches(each, name, atom.origin) for each in but_patterns)
        )

    def property_terms(self, atoms: Terms, name: str) -> Terms:
        spend(1 + len(atoms) / 10)
        listed = (atom.args[0].get(name, TRUE) for atom in of_kind(atoms, "properties"))
        others = (atom.args[1] for atom in of_kind(atoms, "members") if self.selects(atom, name))
        return conjunction(*listed, *others)

    def _with(
        self, shapes: list[Shape], term: Term, hidden_by: Origin | None, path: Terms
    ) -> list[Shape]:
        """Add a term to each shape. `path` has the references that led here."""
        spend(1 + len(shapes))
        while term.kind == "ref":
            term, path = term.args[0], _longer(path, term)
        if term.kind == "all":
            for part in term.args:
                shapes = shapes and self._with(shapes, part, hidden_by, path)
            return shapes
        if term.kind in ("any", "one"):
            cases = term.args if term.kind == "any" else self._exclusive(term)
            found: list[Shape] = []
            for case in cases:
                found += self._possible(self._with(shapes, case, hidden_by, path))
                _check_count(found, term.origin)
            # Many an `if` on one property would double the shapes each time, if all waited.
            is_crowded = term.origin.keyword == "if" and len(found) > _WAITING_IFS
            return self._settled(found) if is_crowded else found
        if term.kind == "not":
            return [each._replace(exclusions=(*each.exclusions, term)) for each in shapes]
        if term.kind == "unevaluated":
            inner = self._with([Shape()], term.args[0], hidden_by, path)
            _check_count(range(len(shapes) * len(inner)), term.origin)
            spend(len(shapes) * len(inner))
            return [
                Shape(
                    outer.types & each.types,
                    (*outer.atoms, *each.atoms, *_for_the_rest(term, each, hidden_by is None)),
                    (*outer.exclusions, *each.exclusions),
                )
                for outer, each in itertools.product(shapes, inner)
            ]
        if term.kind == "types":
            narrower = (each._replace(types=each.types & term.args[0]) for each in shapes)
            return [each for each in narrower if each.types]
        if hidden_by is not None:
            term = dataclasses.replace(term, is_evaluating=False)
        spend(sum(len(each.atoms) for each in shapes) / 100)
        return [each._replace(atoms=(*each.atoms, term)) for each in shapes]

    def _exclusive(self, term: Term) -> Iterator[Term]:
        """Make each branch of a `one` rule out those others that might hold too."""
        marks = [self._marks(branch) for branch in term.args]
        for key in marks[0] if marks else ():
            sets = [each.get(key) for each in marks]
            if all(sets) and len(set().union(*filter(None, sets))) == sum(
                len(s or ()) for s in sets
            ):
                yield from term.args
                return
        for at, (branch, own) in enumerate(zip(term.args, marks, strict=True)):
            spend(len(marks) / 5)
            rivals = (
                term.args[other].opposite(term.origin)
                for other, theirs in enumerate(marks)
                if other != at
                and not any(own[key].isdisjoint(theirs[key]) for key in own & theirs.keys())
            )
            yield Term("all", (branch, *rivals))

    def _marks(self, branch: Term) -> dict[str | None, set[Any]]:
        """Find the constants that tell branches apart at a glance: its own, or a property's."""
        shapes = self._if_near((branch,))
        if shapes is None or len(shapes) != 1:
            return {}
        found: dict[str | None, list[Shape] | None] = {None: shapes}
        if shapes[0].types == {"object"}:
            atoms = _proving(shapes[0].about("object"))
            for name in required(atoms):
                found[name] = self._if_near(self.property_terms(atoms, name))
        return {
            name: set(atom.args[0])
            for name, each in found.items()
            if each and len(each) == 1
            for atom in of_kind(each[0].atoms, "values")
        }

    def _settled(self, shapes: list[Shape]) -> list[Shape]:
        """Turn the exclusions into atoms."""
        settled: list[Shape] = []
        waiting = [(shape, 0) for shape in reversed(self._possible(shapes))]
        while waiting:
            shape, steps = waiting.pop()
            if not shape.exclusions:
                settled.append(shape)
                continue
            exclusion, rest = shape.exclusions[0], shape._replace(exclusions=shape.exclusions[1:])
            (term,), origin = exclusion.args, exclusion.origin
            cases = [rest]
            if self._possible(self._with([rest], term, origin, ())):
                denied = denial(term, origin, functools.partial(self._selected, rest))
                cases = self._possible(self._with([rest], denied, origin, ()))
            waiting += ((each, steps + 1) for each in reversed(cases))
            _check_count(range(max(len(settled) + len(waiting), 10 * steps)), origin)
        return settled

    def _selected(self, shape: Shape, atom: Term) -> list[str]:
        return [name for name in listed(shape.atoms) if self.selects(atom, name)]

    def _possible(self, shapes: list[Shape]) -> list[Shape]:
        """Take out the types that a shape plainly has no value of, and shapes with none left."""
        kept = []
        for shape in shapes:
            spend(2 * len(shape.types))
            types = {each for each in shape.types if self._may_hold(shape.about(each), each)}
            kept += [shape._replace(types=frozenset(types))] if types else []
        return kept

    def _may_hold(self, atoms: Terms, type: str) -> bool:
        if not (atoms := _proving(atoms)):
            return True
        if (values := self.values(atoms, type)) is not None:
            return bool(values)
        if type == "number":
            return bool(numbers.spans(atoms))
        least, most = size_limits(atoms)
        members: list[Terms] = []
        if type == "array":
            members = [item_terms(atoms, at) for at in range(min(least, 4))]
        elif type == "object":
            members = [self.property_terms(atoms, name) for name in required(atoms)]
            least = max(least, len(members))
        return least <= most and all(self._if_near(each) != [] for each in members)

    def _if_near(self, terms: Terms) -> list[Shape] | None:
        is_far = terms in self._open or len(self._open) > _PROOF_DEPTH
        return self._known.get(terms) if is_far else self.of(terms)


def conjunction(*terms: Term) -> Terms:
    """Drop repeats and follow references, so that equal conjunctions are mostly the same tuple."""
    targets = (term.args[0] if term.kind == "ref" else term for term in terms)
    return tuple(dict.fromkeys(term for term in targets if term is not TRUE))


def required(atoms: Terms) -> dict[str, None]:
    return dict.fromkeys(name for atom in of_kind(atoms, "required") for name in atom.args)


def listed(atoms: Terms) -> dict[str, None]:
    """Return the names that the atoms mention, in the order of the output."""
    names = (name for atom in of_kind(atoms, "properties") for name in atom.args[0])
    return dict.fromkeys(names) | required(atoms)


def item_terms(atoms: Terms, index: float) -> Terms:
    spend(1 + len(atoms) / 10)
    own = (atom.args[1] for atom in of_kind(atoms, "item") if atom.args[0] == index)
    return conjunction(*own, *(a.args[1] for a in of_kind(atoms, "items") if a.args[0] <= index))


def _proving(atoms: Terms) -> Terms:
    return tuple(atom for atom in atoms if not atom.is_narrowing)


def _for_the_rest(term: Term, shape: Shape, is_evaluating: bool) -> Terms:
    """Apply `unevaluated` to the members that a shape passes over.

    That narrows, since a member may also count as evaluated by a case that the shape does not have.
    """
    _, type, rest = term.args
    seen = tuple(atom for atom in shape.about(type) if atom.is_evaluating)
    if type == "array":
        if of_kind(seen, "items"):
            return ()
        start = max((atom.args[0] + 1 for atom in of_kind(seen, "item")), default=0)
        return (Term("items", (start, rest), term.origin, type, True, is_evaluating),)
    patterns = tuple(atom.args[0].pattern for atom in of_kind(seen, "members"))
    if None in patterns:
        return ()
    names = frozenset(name for atom in of_kind(seen, "properties") for name in atom.args[0])
    others = Selection(None, names, patterns)
    return (Term("members", (others, rest), term.origin, type, True, is_evaluating),)


def _longer(path: Terms, reference: Term) -> Terms:
    spend(1 + len(path) / 100)
    if reference in path:
        raise SchemaError(f"{reference.origin} leads back to itself")
    return (*path, reference)


def _check_count(cases: list[Shape] | range, origin: Origin) -> None:
    if len(cases) > _MOST_SHAPES:
        raise Unservable(f"{origin} makes over {_MOST_SHAPES} subschemas by combining")
