"""A schema's meaning, as a formula of terms, and the errors that point back at its keywords.

| Kind | Arguments | Holds if |
|---|---|---|
| all, any, one | terms | all, any or just one of them holds |
| not, ref | term | it does not hold; it holds |
| unevaluated | term, type, rest | the term holds, and `rest` for the members that it passes over |
| types | set | the value has one of these types |
| values, not_values | dict by `key_of` | the value is one of these scalars; it is none |
| minimum, maximum | number, is_exclusive | |
| multiple | number | |
| least, most | count | the value has so many characters, items or properties |
| pattern, not_pattern, format | text | |
| item, items | index, term | the item at the index fits; all from there on do |
| contains | index, term, least, most | so many of the items from the index on fit |
| unique | | no two items are equal |
| required | names | |
| properties | dict of terms | |
| members | `Selection`, term | the properties that it selects fit |
| names | term | the names of all properties fit |
| unenforceable | | something holds that no grammar can say |

The kinds from `values` on are atoms. An atom with a `type` holds for all values of other types.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

TYPES = ("null", "boolean", "number", "string", "array", "object")


class Origin(NamedTuple):
    keyword: str
    place: str  # This is a JSON pointer to the schema that has the keyword.

    def __str__(self) -> str:
        place = self.place if len(self.place) <= 200 else f"...{self.place[-200:]}"
        return f"{self.keyword} at {place.encode(errors='replace').decode()}"


_ROOT = Origin("the schema", "#")


class SchemaError(Exception):
    """Why a schema is refused, for whoever sent it."""


class Unenforceable(SchemaError):
    def __init__(self, origin: Origin, reason: str) -> None:
        super().__init__(f"{origin} cannot be enforced: {reason}")
        self.origin = origin


class Unservable(SchemaError):
    """The keywords together leave no value, or too many cases."""


class Selection(NamedTuple):
    """The names that match `pattern`, if there is one, but for those that the rest name."""

    pattern: str | None = None
    but_names: frozenset[str] = frozenset()
    but_patterns: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.but_patterns if self.pattern is None else (self.pattern, *self.but_patterns)


@dataclass(eq=False)
class Term:
    kind: str
    args: tuple[Any, ...]
    origin: Origin = _ROOT
    type: str | None = None
    # The output obeys a narrowing, but the schema does not ask for it. So it proves nothing.
    is_narrowing: bool = False
    is_evaluating: bool = True  # `unevaluated` does not see what stands under a `not`.

    @functools.cached_property
    def _opposites(self) -> dict[Origin, "Term"]:
        return {}

    def opposite(self, origin: Origin) -> "Term":
        """The same term comes back each time, so that a recursive schema has few of them."""
        return self._opposites.setdefault(origin, Term("not", (self,), origin))


Terms = tuple[Term, ...]
TRUE, FALSE = Term("all", ()), Term("any", ())


def of_kind(atoms: Terms, *kinds: str) -> list[Term]:
    return [atom for atom in atoms if atom.kind in kinds]


def size_limits(atoms: Terms) -> tuple[int, float]:
    least = max((atom.args[0] for atom in of_kind(atoms, "least")), default=0)
    return least, min((atom.args[0] for atom in of_kind(atoms, "most")), default=math.inf)


def type_of(value: Any) -> str:
    names = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def key_of(scalar: Any) -> tuple[bool, Any]:
    """Python takes true for 1, and JSON does not."""
    return isinstance(scalar, bool), scalar
