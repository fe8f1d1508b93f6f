"""Takes a tool's schema apart, for families that write each argument between markers of its own.

There a string stands without quotes, so JSON Schema cannot constrain it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Text: TypeAlias = str | tuple[int, int] | None
"""A raw string is this very text, a line with a length in this range, or else any text."""

_HOMES = ("$defs", "definitions")
_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "nullable", *_HOMES),
}
# A string of limited length cannot hold the first character of its closer. That suits only a label.
_LONGEST_LABEL = 128
_DEEPEST = 16


class Inexpressible(Exception):
    """The family's own format cannot guarantee what the schema asks."""


@dataclass(frozen=True, slots=True)
class Parameter:
    key: str
    is_required: bool
    texts: list[Text]
    json_schema: Any
    """The values that are written as JSON fit this. It is None if there are none."""


def parameters_of(schema: Mapping[str, Any], *, has_raw_text: bool) -> list[Parameter]:
    properties, required = schema.get("properties"), schema.get("required", [])
    others = schema.get("additionalProperties")
    if (
        not _has_only(schema, "type", "properties", "required", "additionalProperties")
        or not (isinstance(properties, dict) and isinstance(required, list))
        or not all(isinstance(key, str) and key in properties for key in required)
        or not (others is None or others is False)
    ):
        raise Inexpressible
    parameters = []
    for key, own in properties.items():
        texts, rest = _split(own, schema) if has_raw_text else ([], own)
        parameters.append(Parameter(key, key in required, texts, _with_definitions(rest, schema)))
    return parameters


def _split(schema: Any, root: Mapping[str, Any]) -> tuple[list[Text], Any]:
    """Return the raw strings that a schema allows, and a schema for its other values."""
    options = list(_options(schema, root, 0))
    strings = [each for each in options if each["type"] == "string"]
    if not strings:
        return [], schema
    # Beside a number, a reader would take the string "1" for that number.
    if any(each["type"] not in ("string", "null") for each in options):
        raise Inexpressible
    return [_text(each) for each in strings], {"type": "null"} if options != strings else None


def _options(schema: Any, root: Mapping[str, Any], depth: int) -> Iterator[dict[str, Any]]:
    """Yield schemas of one type each, which together allow what this one does."""
    if depth > _DEEPEST or not isinstance(schema, dict):
        raise Inexpressible
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = schema.get("type", "string" if _has_only(schema) else None)
    branches = schema.get("anyOf", schema.get("oneOf"))
    if isinstance(values, list) and values and _has_only(schema, "type", "const", "enum"):
        for value in values:
            kind = "string" if isinstance(value, str) else "null" if value is None else "other"
            yield {"type": kind, "const": value}
    elif kinds:
        yield from (schema | {"type": k} for k in (kinds if isinstance(kinds, list) else [kinds]))
    elif _has_only(schema, "$ref"):
        yield from _options(_target(schema["$ref"], root), root, depth + 1)
    elif isinstance(branches, list) and branches:
        found = [each for branch in branches for each in _options(branch, root, depth + 1)]
        if not _has_only(schema, "anyOf") and any(each["type"] == "string" for each in found):
            raise Inexpressible
        yield from found
    else:
        raise Inexpressible


def _text(schema: dict[str, Any]) -> Text:
    least, most = schema.get("minLength", 0), schema.get("maxLength", -1)
    if _has_only(schema, "type"):
        return None
    if _has_only(schema, "type", "const") and schema["const"] == schema["const"].strip(" \t\r\n"):
        return str(schema["const"])
    is_bounded = type(least) is int and type(most) is int and 0 <= least <= most <= _LONGEST_LABEL
    if is_bounded and _has_only(schema, "type", "minLength", "maxLength"):
        return least, most
    raise Inexpressible


def _with_definitions(schema: Any, root: Mapping[str, Any]) -> Any:
    """A parameter's schema becomes a root, so it takes along what it may refer to."""
    if not any(_references(schema)):
        return schema
    homes = {home: root[home] for home in _HOMES if home in root}
    if not schema.keys().isdisjoint(_HOMES):
        raise Inexpressible
    for reference in _references([schema, homes]):
        _target(reference, root)
    return schema | homes


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _references(each)


def _target(reference: Any, root: Mapping[str, Any]) -> Any:
    match str(reference).split("/"):
        case ["#", home, name] if home in _HOMES and isinstance(root.get(home), dict):
            if name in root[home]:
                return root[home][name]
    raise Inexpressible


def _has_only(schema: Mapping[str, Any], *keywords: str) -> bool:
    return all(key in keywords or key in _ANNOTATIONS for key in schema)
