"""Splits a prepared schema into branches, each of one type, for the styles that we spell out."""

import json
from typing import Any

from ..schema import subschemas
from ..tree.fuel import Fuel

Branch = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_OWN = ("$defs", "x-guidance")


class Schema:
    """One schema as `schema/` has prepared it, so with only `anyOf` and `$ref` left to follow."""

    def __init__(self, source: str, fuel: Fuel) -> None:
        self.root: dict[str, Any] = json.loads(source.removeprefix("%json "))
        self._fuel = fuel

    def branches(self, schema: dict[str, Any] | bool) -> list[Branch]:
        """Return the alternatives. Each has one `type`, and a scalar may have a `const`."""
        self._fuel.spend(5)
        if schema is False:
            return []
        own = {} if schema is True else {k: v for k, v in schema.items() if k not in _OWN}
        if "$ref" in own:
            return self.branches(self.root["$defs"][_name(own)])
        if "anyOf" in own:
            return [branch for each in own["anyOf"] for branch in self.branches(each)]
        if "enum" in own:
            self._fuel.spend(3 * len(values := own.pop("enum")))
            # Beside it can only be a format or a pattern, which is then still to be checked.
            return [own | {"enum": [each]} if own else _constant(each) for each in values]
        return [own] if own else [{"type": kind} for kind in TYPES if kind != "integer"]

    def alone(self, branches: list[Branch]) -> dict[str, Any]:
        """Return a schema of these branches, with only the definitions that they need."""
        schema = branches[0] if len(branches) == 1 else {"anyOf": branches}
        definitions: dict[str, Any] = {}
        waiting = [schema]
        for each in waiting:  # The list grows on the way.
            self._fuel.spend(len(json.dumps(each)) // 4)
            for part, _, _ in subschemas(each):
                if "$ref" in part and (name := _name(part)) not in definitions:
                    definitions[name] = self.root["$defs"][name]
                    waiting.append(definitions[name])
        needed = {"$defs": definitions} if definitions else {}
        return schema | needed | {"x-guidance": self.root["x-guidance"]}


def is_plain(branch: Branch) -> bool:
    return branch.keys() <= {"type", "const"}


def _name(reference: dict[str, Any]) -> str:
    return str(reference["$ref"]).removeprefix("#/$defs/")


def _constant(value: Any) -> Branch:
    if isinstance(value, list):
        items = [{"enum": [each]} for each in value]
        prefix = {"prefixItems": items} if items else {}
        return {"type": "array", "minItems": len(value), "items": False} | prefix
    if isinstance(value, dict):
        properties = {name: {"enum": [each]} for name, each in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed
    return {"type": _SCALARS[type(value)], "const": value}
