"""Closes a JSON Schema as xgrammar does, so that the output has only the members that it lists."""

from collections.abc import Iterator
from typing import Any

_ANNOTATIONS = {
    *("$schema", "$comment", "title", "description", "default", "examples"),
    *("readOnly", "writeOnly", "deprecated"),
}
_BRANCHES = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_UNNAMED = (*_BRANCHES, "items", "prefixItems", "additionalProperties")
_MEMBERS = {"properties", "patternProperties", "required", "prefixItems"}


def close(schema: Any) -> set[tuple[int, str]]:
    """Forbid unlisted properties and items at every depth, in place.

    xgrammar's output may break a schema that needs unlisted members, or that merges lists of them.
    Such a schema stays open here, so that the output always satisfies it. Return each added keyword
    with its schema's `id`.
    """
    parts = list(_subschemas(schema))
    added: set[tuple[int, str]] = set()
    if any(map(_merges, parts)):
        return added
    for part in parts:
        if part.keys() - _ANNOTATIONS == {"type"} or not part.keys().isdisjoint(_BRANCHES):
            continue  # A bare type allows any members, and each branch closes itself.
        if _is_closable_object(part):
            part["additionalProperties"] = False
            added.add((id(part), "additionalProperties"))
        if _is_closable_array(part):
            part["items"] = False
            added.add((id(part), "items"))
    return added


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and those within it. The values of `const` and `enum` are not schemas."""
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _UNNAMED:
            yield from _subschemas(schema.get(key))
        for key in _NAMED:
            yield from _subschemas(list(_of_type(schema, key, dict).values()))


def _merges(schema: dict[str, Any]) -> bool:
    has_other_list = not schema.keys().isdisjoint((*_BRANCHES, "$ref"))
    has_own_list = not schema.keys().isdisjoint(_MEMBERS)
    return (has_own_list and has_other_list) or len(_of_type(schema, "allOf", list)) > 1


def _is_closable_object(schema: dict[str, Any]) -> bool:
    names = _of_type(schema, "properties", dict)
    return (
        _describes(schema, "object", "properties")
        and schema.keys().isdisjoint(
            ("additionalProperties", "unevaluatedProperties", "propertyNames")
        )
        and all(str(name) in names for name in _of_type(schema, "required", list))
        and _of_type(schema, "minProperties", int) <= len(names)
    )


def _is_closable_array(schema: dict[str, Any]) -> bool:
    return (
        _describes(schema, "array", "prefixItems")
        and schema.keys().isdisjoint(("items", "unevaluatedItems", "contains"))
        and _of_type(schema, "minItems", int) <= len(_of_type(schema, "prefixItems", list))
    )


def _describes(schema: dict[str, Any], kind: str, members: str) -> bool:
    if not schema.keys().isdisjoint(("$ref", "const", "enum")):
        return False  # These say what the value is.
    if "type" not in schema:
        return members in schema
    return schema["type"] == kind or kind in _of_type(schema, "type", list)


def _of_type(schema: dict[str, Any], key: str, kind: type) -> Any:
    """A malformed value counts as empty here, and `reading.py` reports it."""
    return value if isinstance(value := schema.get(key), kind) else kind()
