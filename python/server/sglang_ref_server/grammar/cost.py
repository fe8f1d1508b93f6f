"""Tells from a Lark grammar's text that it is small: certain to compile quickly.

llguidance looks at its fuel only between whole rules, and a short rule can be costly. So this
estimate counts whatever it expands, and gives up on whatever can multiply. A grammar that is
wrongly not called small only takes the way through a child process. A unit is about the work for
one plain character.
"""

import graphlib
import json
import math
import re
from collections.abc import Callable
from typing import Any

SMALL_CHARS = 32_768  # A longer constraint is not even translated in the server's process.
_BUDGET = 65_536
_RULE, _BRANCH, _STRING_RULE, _UNICODE_CLASS, _FOLDED_CLASS = 30, 40, 500, 1000, 10_000
_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions"),
    *("title", "description", "default", "examples", "readOnly", "writeOnly", "deprecated"),
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SIMPLE = {
    *("type", "enum", "const", "minLength", "maxLength", "pattern", "format", *_BOUNDS),
    *("properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems"),
}
_PLAIN_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")
_LEXEME_NAME = re.compile(r"EBNF_\d+")
_COUNT = re.compile(r"(?<!\\x)\{([\d\s,]+)\}")
# A run of parts that may be empty takes time with the square of its length.
_BRANCHES = re.compile(r"[?*|]|(?<!\\x)\{|shared\d")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z-]*i")


def is_small(source: str) -> bool:
    return _total(source, lambda text: _schema(json.loads(text), is_root=True)) <= _BUDGET


def has_short_steps(source: str) -> bool:
    """Tell whether llguidance's limits can end a slow mask. They act only between its steps."""

    def longest_pattern(schema: str) -> float:
        counts = (len(_BRANCHES.findall(each)) for each in _JSON_STRING.findall(schema))
        return math.inf if _BRANCH * max(counts, default=0) > _BUDGET else 0

    return _total(source, longest_pattern) <= 2 * _BUDGET


def _total(source: str, schema_cost: Callable[[str], float]) -> float:
    total = 0.0
    lexemes: dict[str, str] = {}
    try:
        for line in source.split("\n")[1:]:
            name, _, body = line.partition(": ")
            if body.startswith("%json "):
                total += schema_cost(body.removeprefix("%json "))
            elif _LEXEME_NAME.fullmatch(name):
                lexemes[name] = body
            else:
                total += _RULE + _pattern(body)
    except (TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        return math.inf  # The schema is malformed, and llguidance will say how.
    return total + _expanded(lexemes)


def _expanded(lexemes: dict[str, str]) -> float:
    """A lexeme contains each one that it names, so a chain of them can double with each link."""
    uses = {name: _LEXEME_NAME.findall(body) for name, body in lexemes.items()}
    costs: dict[str, float] = {}
    for name in graphlib.TopologicalSorter(uses).static_order():
        costs[name] = _RULE + _pattern(lexemes[name]) + sum(costs[each] for each in uses[name])
    return max(sum(_RULE + len(body) for body in lexemes.values()), *costs.values(), 0)


def _pattern(text: str) -> float:
    cost = len(text) + _UNICODE_CLASS * float(len(re.findall(r"\\[pPsSwWdD]", text)))
    cost += _BRANCH * len(_BRANCHES.findall(text))
    if _IGNORES_CASE.search(text):  # Each character of each class is then looked up.
        cost += _FOLDED_CLASS * len(re.findall(r"\[|\\[pPsSwWdD]|&&|--|~~", text))
    return cost + sum(map(float, re.findall(r"\d+", " ".join(_COUNT.findall(text)))))


def _schema(schema: Any, *, is_root: bool = False) -> float:
    if isinstance(schema, bool):
        return 1
    definitions = [*schema.get("$defs", {}).values(), *schema.get("definitions", {}).values()]
    cost = _RULE + sum(map(_schema, definitions))
    keys = schema.keys() - _ANNOTATIONS - ({"x-guidance"} if is_root else set())
    # Beside any other keyword, each of these three makes llguidance copy and intersect schemas.
    if keys == {"$ref"}:
        return cost if _PLAIN_REFERENCE.fullmatch(schema["$ref"]) else math.inf
    if keys == {"anyOf"} or (keys == {"allOf"} and len(schema["allOf"]) == 1):
        return cost + sum(map(_schema, schema[keys.pop()]))
    if not keys <= _SIMPLE:
        return math.inf
    if values := schema.get("enum", [schema["const"]] if "const" in keys else []):
        cost += len(json.dumps(values)) + _RULE * json.dumps(values).count(",")
    types = schema.get("type", [])
    repeats = 1 if isinstance(types, str) else 1 + len(types) - len(set(types))
    return cost + repeats * max(len(values), 1) * (_scalar(schema) + _members(schema))


def _scalar(schema: dict[str, Any]) -> float:
    cost = _pattern(schema.get("pattern", ""))
    cost += _STRING_RULE * (("pattern" in schema) + ("format" in schema))
    for bound in filter(None, map(schema.get, _BOUNDS)):  # Its pattern has a branch for each digit.
        cost += 10 * (len(repr(bound)) + abs(math.log10(abs(bound)))) ** 2
    return cost


def _members(schema: dict[str, Any]) -> float:
    properties = schema.get("properties", {})
    cost = sum(_RULE + len(name) + _schema(each) for name, each in properties.items())
    # A required name that has no property gets a copy of the additional properties' schema.
    copies = 1 + len(set(schema.get("required", ())) - properties.keys())
    cost += copies * (_RULE + _schema(schema.get("additionalProperties", True)))
    cost += sum(map(_schema, [*schema.get("prefixItems", ()), schema.get("items", True)]))
    return float(cost + _RULE * (abs(schema.get("minItems", 0)) + abs(schema.get("maxItems", 0))))
