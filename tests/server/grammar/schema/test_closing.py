"""Closed schemas. The closed and the bare cases are what xgrammar 0.1.27 and 0.2.9 accept."""

import copy

import jsonschema
import pytest

from sglang_ref_server.grammar.schema import closing

A = {"properties": {"a": {"type": "integer"}}}
PAIR = {"prefixItems": [{"type": "integer"}]}
ONE, TWO = {"a": 1}, {"a": 1, "b": 2}


def closed(schema):
    closing.close(schema := copy.deepcopy(schema))
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize(
    ("schema", "listed", "unlisted"),
    [
        (A, ONE, TWO),
        (A | {"type": ["object", "null"]}, ONE, TWO),
        ({"type": "object", "properties": {}}, {}, ONE),
        ({"type": "object", "patternProperties": {"^a$": {}}}, ONE, TWO),
        ({"properties": {"const": A}}, {"const": ONE}, {"const": TWO}),
        ({"additionalProperties": A}, {"x": ONE}, {"x": TWO}),
        ({"items": A}, [ONE, ONE], [TWO]),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}}, ONE, TWO),
        ({"type": "object", "title": "t", "anyOf": [A]}, ONE, TWO),
        ({"allOf": [A]}, ONE, TWO),
        (PAIR, [1], [1, 2]),
        ({"type": "array", "maxItems": 1}, [], [1]),
    ],
)
def test_only_listed_members_are_allowed(schema, listed, unlisted):
    assert jsonschema.Draft202012Validator(schema).is_valid(unlisted)
    assert closed(schema).is_valid(listed) and not closed(schema).is_valid(unlisted)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "object", "title": "bare"}, TWO),
        ({"type": "array"}, [1, "x"]),
        (A | {"additionalProperties": True}, TWO),
        (A | {"unevaluatedProperties": True}, TWO),
        ({"const": A}, A),
        ({"type": "object", "enum": [TWO]}, TWO),
        # Closing these would leave no value that satisfies them.
        (A | {"required": ["b"]}, TWO),
        (A | {"minProperties": 2}, TWO),
        ({"type": "array", "minItems": 1}, [1]),
        ({"allOf": [A, {"properties": {"b": {}}, "required": ["b"]}]}, TWO),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}, "required": ["b"]}, TWO),
    ],
)
def test_what_stays_open(schema, value):
    assert closed(schema).is_valid(value)
