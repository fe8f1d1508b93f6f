"""Drafts the objects of a shape.

A listed property gets all the terms that apply to its name. The other names are split into regions
that do not overlap, which llguidance refuses, and that are not empty, which would leave it with a
comma and no name to follow.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from . import languages, strings
from .automata import Automaton, Verdict
from .drafts import MOST_CASES, Draft
from .formats import FORMATS
from .shapes import Shapes, conjunction, listed, required
from .terms import FALSE, Term, Terms, Unenforceable, of_kind, size_limits
from .work import report_unenforced, spend

_Regions = dict[str | None, Terms]  # The key is a pattern, or None for all other names.


def drafts(shapes: Shapes, atoms: Terms) -> Iterator[Draft]:
    needed, (least, most) = required(atoms), size_limits(atoms)
    names, rules = listed(atoms), of_kind(atoms, "names")
    spellings = _spellings(shapes, rules)
    given = [shapes.values(each, "string") for each in spellings]
    names |= dict.fromkeys(name for each in given for name in each or ())
    properties = {name: shapes.property_terms(atoms, name) for name in names}
    if rules:
        allowed = languages.either(map(shapes.strings.language, spellings))
        with strings.blaming(rules[0].origin):
            properties |= {n: (FALSE,) for n in names if not languages.holds(allowed, n)}
    free = [each for each, values in zip(spellings, given, strict=True) if values is None]
    present = {name: terms for name, terms in properties.items() if shapes.of(terms)}
    optional = [name for name in present if name not in needed]
    if needed.keys() - present.keys():
        return
    if least <= len(needed) and most == math.inf:
        yield _draft(properties, needed, _regions(shapes, atoms, free, names, ()))
    elif optional and least <= len(present):  # llguidance counts only unlisted properties.
        for chosen, open_names in _choices(
            atoms, optional, least - len(needed), most - len(needed)
        ):
            kept = needed.keys() | chosen | set(open_names)
            some = {name: terms for name, terms in present.items() if name in kept}
            yield _draft(some, needed | dict.fromkeys(chosen), {})
    elif len(present) <= most:
        regions = _regions(shapes, atoms, free, present, names.keys() - present.keys())
        usable = [terms for terms in regions.values() if shapes.of(terms)]
        schema, needs = _draft(present, present, regions)
        if least > len(present) + 1:
            report_unenforced(f"{of_kind(atoms, 'least')[0].origin}, as a name may be repeated")
        if usable and most > len(present):
            schema |= {"minProperties": least} | (
                {"maxProperties": most} if most < math.inf else {}
            )
            yield Draft(schema, (*needs, *usable[: least > len(present)]))
        elif least <= len(present):
            yield _draft(present, present, {})


def _draft(properties: dict[str, Terms], needed: dict[str, Any], regions: _Regions) -> Draft:
    spend(len(properties))
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": list(needed)}
    schema["additionalProperties"] = regions.get(None, False)
    if patterns := {pattern: terms for pattern, terms in regions.items() if pattern is not None}:
        schema["patternProperties"] = patterns
    return Draft(schema, tuple(properties[name] for name in needed))


def _choices(
    atoms: Terms, names: list[str], least: int, most: float
) -> Iterator[tuple[set[str], list[str]]]:
    """Yield names to require and names to leave optional, so that `least` to `most` appear."""
    least, is_capped = max(least, 0), most < len(names)
    sizes = range(least, int(most) + 1) if is_capped else [least]
    picks = (pick for size in sizes for pick in itertools.combinations(range(len(names)), size))
    for count, pick in enumerate(picks):
        if count == MOST_CASES:
            origin = of_kind(atoms, "most" if is_capped else "least")[0].origin
            raise Unenforceable(origin, f"the properties can be chosen in over {MOST_CASES} ways")
        yield {names[at] for at in pick}, [] if is_capped else names[max(pick, default=-1) + 1 :]


def _spellings(shapes: Shapes, rules: list[Term]) -> list[Terms]:
    """Return the atoms of each kind of string that a name may be."""
    cases = shapes.of(conjunction(*(rule.args[0] for rule in rules)))
    found = [shape.about("string") for shape in cases if "string" in shape.types]
    for atom in of_kind(tuple(itertools.chain(*found)), "unenforceable"):
        raise Unenforceable(atom.origin, "no grammar can rule out just those names")
    return found


def _regions(
    shapes: Shapes,
    atoms: Terms,
    spellings: list[Terms],
    names: Collection[str],
    banned: Collection[str],
) -> _Regions:
    """Split up the other names. llguidance takes `names` out of each region, but not `banned`."""
    members = of_kind(atoms, "members")
    patterns = list(dict.fromkeys(each for atom in members for each in atom.args[0].patterns))

    def terms(matched: set[str]) -> Terms:
        spend(len(members))
        return conjunction(
            *(
                atom.args[1]
                for atom in members
                if atom.args[0].pattern in (None, *matched)
                and matched.isdisjoint(atom.args[0].but_patterns)
            )
        )

    is_free = () in spellings and not banned
    if not spellings or (not patterns and (is_free or not shapes.of(terms(set())))):
        return {None: terms(set())} if spellings else {}
    # These usual cases need no automaton.
    is_bare = not (names or banned or patterns) and len(spellings) == 1
    if is_bare and (pattern := _as_pattern(spellings[0])):
        return {pattern: terms(set())}
    is_lone = is_free and len(patterns) == 1 and strings.is_plain(patterns[0])
    is_apart = is_lone and not any(
        shapes.strings.matches(patterns[0], name, members[0].origin) for name in names
    )
    if is_apart and shapes.of(terms({*patterns})):
        return {patterns[0]: terms({*patterns}), None: terms(set())}
    culprits = [atom for atom in members if atom.args[0].pattern is not None]
    with strings.blaming([*of_kind(atoms, "names"), *culprits, *atoms][0].origin):
        allowed = languages.either(map(shapes.strings.language, spellings))
        allowed = languages.both([allowed, languages.opposite(strings.one_of(list(banned)))])
        is_allowed, is_listed = len(patterns), len(patterns) + 1
        automaton = Automaton(
            [*map(shapes.strings.found, patterns), allowed, strings.one_of(list(names))]
        )
        verdicts = dict.fromkeys(automaton.verdicts)
        regions: _Regions = {}

        def stands_for_itself(matched: Verdict, region: Terms) -> bool:
            """Tell whether a region may be written as the one pattern that it came from."""
            spend(len(verdicts) / 5 + len(names))
            sharing = [each - {is_allowed} for each in verdicts if each & matched]
            if any(len(each - {is_listed}) > 1 for each in sharing):
                return False
            # llguidance adds a pattern's schema to the listed names that match it.
            language = shapes.strings.found(patterns[min(matched)])
            is_simple = not region or all(
                shape.types.isdisjoint(("array", "object")) for shape in shapes.of(region)
            )
            return strings.is_plain(patterns[min(matched)]) and all(
                is_simple and set(region) <= set(shapes.property_terms(atoms, name))
                for name in names
                if languages.holds(language, name)
            )

        for verdict in (each for each in verdicts if is_allowed in each and is_listed not in each):
            matched = verdict - {is_allowed}
            region = terms({patterns[at] for at in matched})
            if is_free and not matched:
                regions[None] = region
            elif not shapes.of(region) and not (is_free and shapes.of(terms(set()))):
                continue  # No other region could take these names.
            elif is_free and stands_for_itself(matched, region):
                regions[patterns[min(matched)]] = region
            else:
                regions[automaton.pattern(verdict.__eq__)] = region
        return regions


def _as_pattern(atoms: Terms) -> str | None:
    least, most = size_limits(atoms)
    if len(of_kind(atoms, "least", "most")) == len(atoms):
        return f"^(?s:.){{{least},{'' if most == math.inf else most}}}$"
    if len(atoms) == 1 and atoms[0].kind in ("pattern", "format"):
        pattern: str = FORMATS[atoms[0].args[0]] if atoms[0].kind == "format" else atoms[0].args[0]
        return pattern if strings.is_plain(pattern) else None
    return None
