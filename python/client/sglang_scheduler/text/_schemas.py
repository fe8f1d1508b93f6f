"""What the client does to a caller's JSON Schema: it closes its objects, or moves it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

# The values of these keywords are data, in which a "$ref" is no reference.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
# The values of these map names to schemas, and a name there is no keyword.
_NAMING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTING_KEYWORDS = ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties")
_SAYS_WHICH_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
# With one of these, an object's keys may be listed in several places.
_COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}
_CONDITIONS = {"if", "not", "dependentSchemas", "dependentRequired", "dependencies"}


def closed(schema: Any) -> Any:
    """Return a copy in which an object that lists its properties allows no others.

    A schema that combines lists of properties stays as it is, as nothing might fit it if closed.
    """
    parts = list(_parts(schema := copy.deepcopy(schema)))
    if not any(map(_combines, parts)):
        for part in filter(_lists_its_keys, parts):
            part["additionalProperties"] = False
    return schema


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _NAMING_KEYWORDS and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in _NESTING_KEYWORDS:
                yield from _parts(value)


def _combines(part: dict[str, Any]) -> bool:
    ways = part.keys() & _COMBINING_KEYWORDS
    is_beside_keys = ways and ("properties" in part or "required" in part)
    is_several = len(ways) > 1 or (isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1)
    return bool(is_beside_keys or is_several or part.keys() & _CONDITIONS)


def _lists_its_keys(part: dict[str, Any]) -> bool:
    names, required = part.get("properties"), part.get("required", [])
    return (
        isinstance(names, dict)
        and isinstance(required, list | tuple)
        and all(isinstance(name, str) and name in names for name in required)
        and part.keys().isdisjoint((*_SAYS_WHICH_KEYS, "minProperties"))
    )


def moved(schema: Any, home: str) -> Any:
    """Return a copy whose references still hold once it lies at the pointer `home`."""
    if isinstance(schema, list | tuple):
        return [moved(each, home) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value[:2] in ("#", "#/"):
            result[key] = home + value[1:]
        elif key in _NAMING_KEYWORDS and isinstance(value, Mapping):
            result[key] = {name: moved(each, home) for name, each in value.items()}
        elif key not in _DATA_KEYWORDS:
            result[key] = moved(value, home)
    return result
