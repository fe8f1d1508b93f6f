"""The pieces of Lark that the translations share."""

import json
from typing import Any

from .schema import SchemaError, prepare, spend, subschemas

# The whitespace between JSON's tokens is bounded, or a small model might never stop writing it.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
_NESTING = frozenset({"properties", "additionalProperties", "items", "prefixItems", "$ref"})
# llguidance recurses once for each level of a grammar, and a level takes at least one part.
MOST_PARTS = 20_000
_MOST_LEVELS = 127
# llguidance's time for a token grows with the square of the choices that are open at that point.
# Those that open the output are worked out while compiling, so EBNF and tags may have more there.
MOST_CHOICES, _MOST_OPTIONAL = 2000, 1000


class GrammarError(Exception):
    """Why a constraint does not compile, for whoever sent it."""


def check_parts(count: int, parts: str, limit: int = MOST_PARTS) -> None:
    if count > limit:
        raise GrammarError(f"has {count} {parts}, but the limit is {limit}")


def parse_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text.removeprefix("\ufeff"), parse_constant=refuse)
    except ValueError as error:
        raise GrammarError(f"is not valid JSON: {error}") from None


def json_schema(schema: Any, *, is_closed: bool = False) -> str:
    """Return the body of a rule for the JSON that fits a schema."""
    if not (schema is True or isinstance(schema, dict)):
        raise GrammarError("a schema must be a JSON object, or true")
    levels = _levels(schema)
    spend(sum(map(len, levels)))
    check_parts(sum(map(len, levels)), "objects and arrays")
    if len(levels) > _MOST_LEVELS:
        raise GrammarError(f"nests objects and arrays over {_MOST_LEVELS} levels deep")
    try:
        plain = prepare(schema, is_closed=is_closed)
    except SchemaError as error:
        raise GrammarError(str(error)) from None
    for part, _, _ in subschemas(plain):
        _check_width(part)
    return f"%json {json.dumps(plain | {'x-guidance': {'whitespace_pattern': _JSON_WHITESPACE}})}"


def _levels(value: Any) -> list[list[Any]]:
    """List the objects and arrays at each depth of a value."""
    levels, members = [], [value]
    while parts := [each for each in members if isinstance(each, dict | list)]:
        levels.append(parts)
        members = [each for p in parts for each in (p.values() if isinstance(p, dict) else p)]
    return levels


def _check_width(schema: dict[str, Any]) -> None:
    check_parts(max(_optional_runs(schema)), "optional properties in a row", _MOST_OPTIONAL)
    nested = (each for each in schema.get("anyOf", ()) if _NESTING & each.keys())
    count = sum(max(2 * _optional_runs(each)[0], 1) for each in nested)
    check_parts(count, "ways to begin one anyOf", MOST_CHOICES)  # Its scalars share one lexeme.


def _optional_runs(schema: dict[str, Any]) -> list[int]:
    """Count the optional properties before the first required one, and after each."""
    required, runs = set(schema.get("required", ())), [0]
    for name in schema.get("properties", ()):
        if name in required:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    # The digit, word and space classes match only ASCII, as they do upstream.
    return f"/{regex_to_lark(pattern, 'dws')}/"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def characters(text: str) -> str:
    """Make a lexeme of each character. A longer one could swallow the next rule's text."""
    return f"({' '.join(map(string, text)) or string('')})"
