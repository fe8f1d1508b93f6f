"""Gives a call's arguments the types that the tool's schema asks for."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from sglang_scheduler.text._replies.literals import LiteralReader

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def typed(arguments: dict[str, Any], schema: Mapping[str, Any], *, quoted: bool) -> dict[str, Any]:
    """Pass `quoted` if the format tells strings from other values. What does not fit stays."""
    properties = schema.get("properties")
    if not isinstance(properties, Mapping):
        return arguments
    return {
        key: _typed(value, list(_types(properties.get(key), schema, set())), quoted)
        for key, value in arguments.items()
    }


def _typed(value: Any, types: list[str], quoted: bool) -> Any:
    if isinstance(value, str):
        return value if quoted and "string" in types else _converted(value, types)
    if isinstance(value, list) and not quoted and "array" not in types:  # The key was repeated.
        return [_converted(each, types) if isinstance(each, str) else each for each in value]
    return str(value) if type(value) is int and set(types) - {"null"} == {"string"} else value


def _converted(text: str, types: list[str]) -> Any:
    if not set(types) - {"string"}:
        return text
    value = _spelt(text)
    kind = _TYPES[type(value)]
    if kind == "number" and not math.isfinite(value):
        return text
    for wanted in types:
        if wanted == "boolean" and text.strip().lower() in _FLAGS:
            return _FLAGS[text.strip().lower()]
        if wanted == "integer" and kind == "number" and value.is_integer():
            return int(value)
        if kind != "string" and (wanted == kind or (wanted, kind) == ("number", "integer")):
            return value
    return text


def _spelt(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with contextlib.suppress(ValueError):
        return LiteralReader(text).value()
    return text


def _types(schema: Any, root: Mapping[str, Any], seen: set[int]) -> Iterator[str]:
    if not isinstance(schema, Mapping) or id(schema) in seen:
        return
    seen.add(id(schema))
    stated = schema.get("type")
    yield from (each for each in [stated, *_listed(stated)] if isinstance(each, str))
    values = [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]
    yield from (_TYPES[type(each)] for each in values if type(each) in _TYPES)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for choice in _listed(schema.get(keyword)):
            yield from _types(choice, root, seen)
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _types(target, root, seen)
    if schema.get("nullable") is True:
        yield "null"


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
