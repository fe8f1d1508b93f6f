"""The opposite of each kind of term."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from .terms import FALSE, TYPES, Origin, Term
from .work import spend


def denial(term: Term, origin: Origin, selected: Callable[[Term], Iterable[str]]) -> Term:
    """Say that a term does not hold, by moving the `not` one level into it.

    `selected` gives the known names that a `members` atom selects.
    """
    kind, args = term.kind, term.args

    def atom(kind: str, *args: Any) -> Term:
        return Term(kind, args, origin, term.type)

    def case(*parts: Term) -> Term:
        return Term("all", parts)

    def cases(*parts: Term) -> Term:
        return Term("any", parts, origin)

    if term.is_narrowing:
        return FALSE
    if kind in ("all", "ref"):
        return cases(*(each.opposite(origin) for each in args))
    if kind in ("any", "one"):
        spend(len(args) ** (2 if kind == "one" else 1))
        pairs = itertools.combinations(args if kind == "one" else (), 2)
        return cases(case(*(each.opposite(origin) for each in args)), *(case(*p) for p in pairs))
    if kind == "not":
        return case(*args)
    if kind == "types":
        return atom("types", set(TYPES) - args[0])
    if kind == "values":
        return atom("not_values", *args)
    broken = atom("unenforceable")
    if kind == "unevaluated":
        return cases(args[0].opposite(origin), case(atom("types", {args[1]}), broken))
    if kind in ("minimum", "maximum"):
        broken = atom("maximum" if kind == "minimum" else "minimum", args[0], not args[1])
    elif kind in ("least", "most"):
        broken = atom("most", args[0] - 1) if kind == "least" else atom("least", args[0] + 1)
    elif kind == "pattern":
        broken = atom("not_pattern", *args)
    elif kind == "item":
        broken = case(atom("least", args[0] + 1), atom(kind, args[0], args[1].opposite(origin)))
    elif kind == "items":
        broken = atom("contains", args[0], args[1].opposite(origin), 1, math.inf)
    elif kind == "contains":
        start, inner, least, most = args
        fewer = atom(kind, start, inner, 0, least - 1) if least else FALSE
        more = FALSE if most == math.inf else atom(kind, start, inner, int(most) + 1, math.inf)
        broken = cases(fewer, more)
    elif kind == "required":
        broken = cases(*(atom("properties", {name: FALSE}) for name in args))
    elif kind in ("properties", "members"):
        members = args[0] if kind == "properties" else dict.fromkeys(selected(term), args[1])
        wrong = (
            case(atom("required", name), atom("properties", {name: each.opposite(origin)}))
            for name, each in members.items()
        )
        broken = cases(*wrong, *([broken] if kind == "members" else []))
    return case(atom("types", {term.type}), broken)
