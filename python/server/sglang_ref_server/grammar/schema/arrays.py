"""Drafts the arrays of a shape."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import numbers
from .drafts import MOST_CASES, Draft
from .shapes import Shapes, conjunction, item_terms
from .terms import Origin, Term, Terms, Unenforceable, key_of, of_kind, size_limits
from .work import spend

_CONTAINS_OFFSETS = 8


class _Layout(NamedTuple):
    prefix: list[Terms]
    rest: Terms
    least: int
    most: float

    def at(self, index: int) -> Terms:
        return self.prefix[index] if index < len(self.prefix) else self.rest


def drafts(shapes: Shapes, atoms: Terms) -> Iterator[Draft]:
    unique = of_kind(atoms, "unique")
    for layout in _layouts(atoms):
        prefix, rest, least, most = layout
        if unique and most > 1 and (len(prefix) > 1 or shapes.of(rest)):
            if arrays := _distinct(shapes, layout, unique[0].origin):
                yield Draft({"enum": arrays})
            continue
        schema: dict[str, Any] = {"type": "array"} | ({"prefixItems": prefix} if prefix else {})
        schema["items"] = rest if most > len(prefix) else False
        schema |= {"minItems": least} if least else {}
        schema |= {"maxItems": most} if most < math.inf else {}
        yield Draft(schema, tuple(map(layout.at, range(min(least, len(prefix) + 1)))))


def _layouts(atoms: Terms) -> Iterator[_Layout]:
    """Place the items that `contains` asks for in one run, at each of the first few indexes."""
    least, most = size_limits(atoms)
    wishes = of_kind(atoms, "contains")
    ends = [atom.args[0] + (atom.kind == "item") for atom in of_kind(atoms, "item", "items")]
    fixed = max([0, *ends, *(atom.args[0] for atom in wishes)])
    if sum(atom.args[2] for atom in wishes) > MOST_CASES:
        raise Unenforceable(wishes[0].origin, f"it asks for over {MOST_CASES} items")
    if any(atom.args[2] > atom.args[3] for atom in wishes):
        return
    run = [atom for atom in wishes for _ in range(atom.args[2])]

    def terms(index: float, wish: Term | None) -> Terms:
        """Where `contains` has a limit, no item but its own may fit it."""
        limited = (
            a for a in wishes if a is not wish and a.args[3] < math.inf and a.args[0] <= index
        )
        wanted = [wish.args[1]] if wish else []
        unwanted = (atom.args[1].opposite(atom.origin) for atom in limited)
        return conjunction(*item_terms(atoms, index), *wanted, *unwanted)

    first = max((atom.args[0] for atom in run), default=0)
    for offset in range(first, fixed + _CONTAINS_OFFSETS) if run else [0]:
        placed, end = dict(enumerate(run, offset)), offset + len(run)
        if max(least, end) <= most:
            prefix = [terms(at, placed.get(at)) for at in range(int(min(max(fixed, end), most)))]
            yield _Layout(prefix, terms(math.inf, None), max(least, end), most)


def _distinct(shapes: Shapes, layout: _Layout, origin: Origin) -> list[list[Any]]:
    """List the arrays without repeats: in any order if they are few, or else in the schema's."""
    count = int(min(len(layout.prefix) + 1, layout.most))
    choices = [_values(shapes, layout.at(at), origin) for at in range(count)]
    for is_ordered in (False, True):
        arrays = list(itertools.islice(_arrays(layout, choices, is_ordered), 4 * MOST_CASES))
        whole = [array for array in arrays if len(array) >= layout.least]
        if len(arrays) < 4 * MOST_CASES and len(whole) <= (MOST_CASES if is_ordered else 100):
            return whole
    raise Unenforceable(origin, f"the items can be chosen in over {MOST_CASES} ways")


def _arrays(layout: _Layout, choices: list[list[Any]], is_ordered: bool) -> Iterator[list[Any]]:
    arrays: list[list[Any]] = [[]]
    yield []
    for array in arrays:  # The list grows on the way.
        if len(array) < layout.most:
            options, taken = choices[min(len(array), len(choices) - 1)], set(map(key_of, array))
            spend(len(options))
            if is_ordered and len(array) > len(layout.prefix):
                options = options[list(map(key_of, options)).index(key_of(array[-1])) :]
            longer = [[*array, each] for each in options if key_of(each) not in taken]
            arrays += longer
            yield from longer


def _values(shapes: Shapes, terms: Terms, origin: Origin) -> list[Any]:
    found = []
    for shape in shapes.of(terms):
        for type in sorted(shape.types):
            atoms = shape.about(type)
            values = shapes.values(atoms, type)
            if values is None and type == "number":
                values = numbers.listed(atoms, MOST_CASES)
            is_vague = of_kind(atoms, "unenforceable") or any(map(shapes.strings.is_opaque, atoms))
            if values is None or is_vague:
                reason = "the items must come from a short list of scalars, such as an enum"
                raise Unenforceable(origin, reason)
            found += values
    return list({key_of(value): value for value in found}.values())
