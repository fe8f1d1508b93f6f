"""Prepares a schema: strictly for our own protocol, and as an engine would for a stand-in."""

import copy
from collections.abc import Callable
from typing import Any

from . import closing
from .reading import Reader
from .terms import Origin, Unenforceable, Unservable
from .work import report_unenforced
from .writing import Writer

# xgrammar passes over these, but for `oneOf`, which it takes as `anyOf`.
_BEYOND_XGRAMMAR = frozenset(
    {"oneOf", "not", "if", "contains", "uniqueItems"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_SINGLE_SKIPS = 8  # Each skip starts the work again, so later ones take a keyword everywhere.


def prepare(schema: Any, *, is_closed: bool) -> dict[str, Any]:
    """A closed schema is a stand-in's. What cannot be enforced is then reported, not refused."""
    if not is_closed:
        return Writer(Reader(schema, (), lambda _: False).read()).write()
    closed = copy.deepcopy(schema)
    added = closing.close(closed)
    try:
        return _leniently(lambda skips: Reader(closed, added, skips), set())
    except Unservable:  # Closing may have taken away a member that another keyword needs.
        try:
            return _leniently(lambda skips: Reader(schema, (), skips), set())
        except Unservable:
            return _leniently(lambda skips: Reader(closed, added, skips), set(_BEYOND_XGRAMMAR))


def _leniently(
    start: Callable[[Callable[[Origin], bool]], Reader], keywords: set[str]
) -> dict[str, Any]:
    origins: set[Origin] = set()
    while True:
        reader = start(lambda origin: origin in origins or origin.keyword in keywords)
        try:
            written = Writer(reader.read()).write()
        except Unenforceable as error:
            if error.origin in origins or error.origin.keyword in keywords:
                raise
            origins.add(error.origin)
            if len(origins) > _SINGLE_SKIPS:
                keywords.add(error.origin.keyword)
        else:
            for origin in reader.skipped:
                report_unenforced(str(origin))
            return written
