"""What the parts of `writing.py` hand it."""

from typing import Any, NamedTuple

from .terms import Terms

MOST_CASES = 1024  # One keyword is spelled out as at most this many cases.


class Draft(NamedTuple):
    """A schema for llguidance, in which each subschema is still a tuple of terms.

    Some value fits it if some value fits each of `needs`.
    """

    schema: dict[str, Any]
    needs: tuple[Terms, ...] = ()
