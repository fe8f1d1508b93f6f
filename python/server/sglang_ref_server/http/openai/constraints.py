"""OpenAI's `response_format`, and SGLang's own constraints beside it."""

import json

from ...grammar import Kind
from ...worker import checks
from ...worker.errors import invalid
from ...worker.generation.params import Grammar
from ..fields import Fields

_OWN: dict[str, Kind] = {"json_schema": "json_schema", "regex": "regex", "ebnf": "ebnf_grammar"}
_FORMATS = ("text", "json_object", "json_schema", "structural_tag")


def is_constrained(body: Fields) -> bool:
    return grammar_of(body) is not None


def grammar_of(body: Fields) -> Grammar | None:
    found = [
        Grammar(name, kind, text)
        for name, kind in _OWN.items()
        if (text := body.get(name, str, ""))
    ]
    if body.has("response_format") and (grammar := _of_format(body.inner("response_format"))):
        found.append(grammar)
    if len(found) > 1:
        raise invalid(", ".join(each.field for each in found), "only one of them may be set")
    return found[0] if found else None


def _of_format(given: Fields) -> Grammar | None:
    match checks.one_of(given.path("type"), given.need("type", str), _FORMATS):
        case "json_object":
            return Grammar("response_format", "json_schema", '{"type": "object"}')
        case "json_schema":
            is_bare = given.has("schema") and not given.has("json_schema")
            schema = (given if is_bare else given.inner("json_schema")).need("schema", dict)
            return Grammar("response_format", "json_schema", json.dumps(schema))
        case "structural_tag":
            return Grammar("response_format", "structural_tag", json.dumps(given.values))
    return None
