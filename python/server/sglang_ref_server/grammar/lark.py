"""The pieces of Lark that the translations share."""

import json
from typing import Any

# The whitespace between JSON's tokens is bounded, or a small model might never stop writing it.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
# llguidance recurses once for each level of a grammar, and a level takes at least one part.
MOST_PARTS = 20_000


class GrammarError(Exception):
    """Why a constraint does not compile, for whoever sent it."""


def check_parts(count: int, parts: str) -> None:
    if count > MOST_PARTS:
        raise GrammarError(f"has {count} {parts}, but the limit is {MOST_PARTS}")


def parse_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text.removeprefix("\ufeff"), parse_constant=refuse)
    except ValueError as error:
        raise GrammarError(f"is not valid JSON: {error}") from None


def json_schema(schema: Any) -> str:
    if not (schema is True or isinstance(schema, dict)):
        raise GrammarError("a schema must be a JSON object, or true")
    options = {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}}
    text = json.dumps(options if schema is True else schema | options)
    check_parts(text.count("{") + text.count("["), "objects and arrays")
    return f"%json {text}"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    # The digit, word and space classes match only ASCII, as they do upstream.
    return f"/{regex_to_lark(pattern, 'dws')}/"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def characters(text: str) -> str:
    """Make a lexeme of each character. A longer one could swallow the next rule's text."""
    return f"({' '.join(map(string, text)) or string('')})"
