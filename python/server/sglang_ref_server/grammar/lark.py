"""The pieces of Lark that the translations share."""

import json
import urllib.parse
from typing import Any

from . import closing

# The whitespace between JSON's tokens is bounded, or a small model might never stop writing it.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
_NESTING = frozenset({"properties", "additionalProperties", "items", "prefixItems", "$ref"})
# llguidance recurses once for each level of a grammar, and a level takes at least one part.
MOST_PARTS = 20_000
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
    if not (schema is True or isinstance(schema, dict)):
        raise GrammarError("a schema must be a JSON object, or true")
    options = {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}}
    if schema is True:
        return f"%json {json.dumps(options)}"
    parts = _parts(schema)
    check_parts(len(parts), "objects and arrays")
    if is_closed:
        closing.close(schema)
    unused = set(map(id, _parts(_unused_definitions(schema, parts))))
    for part in parts:
        if isinstance(part, dict) and id(part) not in unused:
            _check_width(part)
    return f"%json {json.dumps(schema | options)}"


def _parts(value: Any) -> list[Any]:
    """List an object or array, and all those within it."""
    parts = [value]
    for part in parts:  # The list grows on the way.
        members = part.values() if isinstance(part, dict) else part
        parts += (each for each in members if isinstance(each, dict | list))
    return parts


def _unused_definitions(schema: dict[str, Any], parts: list[Any]) -> list[Any]:
    """List the definitions that no reference can name. They never shape the output."""
    references = [str(part["$ref"]) for part in parts if isinstance(part, dict) and "$ref" in part]
    if not all(each == "#" or each.startswith("#/") for each in references):
        return []  # An anchor or an id may name any of them.
    steps = {step for each in references for step in urllib.parse.unquote(each).split("/")}
    named = {step.replace("~1", "/").replace("~0", "~") for step in steps}
    groups = (each for key in ("$defs", "definitions") if isinstance(each := schema.get(key), dict))
    return [value for group in groups for name, value in group.items() if name not in named]


def _check_width(schema: dict[str, Any]) -> None:
    check_parts(max(_optional_runs(schema)), "optional properties in a row", _MOST_OPTIONAL)
    for key in ("anyOf", "oneOf"):
        if isinstance(options := schema.get(key), list):  # Its scalars share one lexeme.
            nested = (each for each in options if isinstance(each, dict) and _NESTING & each.keys())
            count = sum(max(2 * _optional_runs(each)[0], 1) for each in nested)
            check_parts(count, f"ways to begin one {key}", MOST_CHOICES)


def _optional_runs(schema: dict[str, Any]) -> list[int]:
    """Count the optional properties before the first required one, and after each."""
    properties, required = schema.get("properties"), schema.get("required")
    names = set(map(str, required)) if isinstance(required, list) else set()
    runs = [0]
    for name in properties if isinstance(properties, dict) else ():
        if name in names:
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
