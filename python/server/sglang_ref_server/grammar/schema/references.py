"""Walks a schema's subschemas, and finds the one that a `$ref` names."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .work import spend

_NAMED = (
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
)
_UNNAMED = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_BASE = "https://schema.invalid/"  # Relative ids need a base. Nothing is ever fetched.


def below(place: str, step: object) -> str:
    # Each place repeats its parents, so long ones are cut.
    return f"{place[-400:]}/{str(step)[:80].replace('~', '~0').replace('/', '~1')}"


def subschemas(root: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield each schema that is an object, with its place and its parent, parents first."""
    found: list[tuple[Any, str, Any]] = [(root, "#", None)]
    for schema, place, parent in found:  # The list grows on the way.
        if not isinstance(schema, dict):
            continue
        spend(0.2 * len(schema))
        yield schema, place, parent
        for key, value in schema.items():
            if key in _NAMED and isinstance(value, dict):
                found += ((value[name], below(f"{place}/{key}", name), schema) for name in value)
            elif key in _UNNAMED and isinstance(value, list):
                found += ((each, f"{place}/{key}/{at}", schema) for at, each in enumerate(value))
            elif key in _UNNAMED:
                found.append((value, f"{place}/{key}", schema))


class References:
    """The ids and anchors of one schema. It does not change once it is built."""

    def __init__(self, root: Any) -> None:
        self._bases: dict[int, str] = {}
        self._named: dict[str, tuple[Any, str]] = {_BASE: (root, "#")}
        is_draft_4 = isinstance(root, dict) and "draft-04" in str(root.get("$schema"))
        for schema, place, parent in subschemas(root):
            base = self._bases.get(id(parent), _BASE)
            if isinstance(name := schema.get("id" if is_draft_4 else "$id"), str):
                base, anchor = _join(base, name)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, (schema, place))
            for key in ("$anchor", "$dynamicAnchor"):
                if key in schema:
                    self._named.setdefault(f"{base}#{schema[key]}", (schema, place))
            self._bases[id(schema)] = base
        self._root_base = self._bases.get(id(root), _BASE)

    def find(self, schema: dict[str, Any]) -> tuple[Any, str] | None:
        """Return what the schema's `$ref` names, and its place."""
        base, fragment = _join(self._bases.get(id(schema), self._root_base), schema["$ref"])
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{base}#{fragment}")
        if base not in self._named:
            return None
        target, place = self._named[base]
        for escaped in unquote(fragment).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            if isinstance(target, dict) and step in target:
                target = target[step]
            elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step):
                if int(step) >= len(target):
                    return None
                target = target[int(step)]
            else:
                return None
            place = below(place, step)
        return target, place


def _join(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # `urljoin` would lose a base such as a URN.
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address, fragment
