import json

import pytest

from sglang_ref_server.grammar import cost
from sglang_ref_server.grammar.source import translate


def is_small(kind, grammar):
    text = grammar if isinstance(grammar, str) else json.dumps(grammar)
    assert len(text) <= cost.SMALL_CHARS
    return cost.is_small(translate(kind, text)[0])


def is_small_unprepared(schema):
    return cost.is_small(f"%llguidance {{}}\nstart: %json {json.dumps(schema)}")


def nested(wrap, depth=30):
    return wrap(nested(wrap, depth - 1)) if depth else {"type": "string"}


def in_tag(schema):
    return {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": schema, "end": "</f>"}]}


PYDANTIC = {
    "title": "Person",
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": r"^\w+$", "maxLength": 40, "description": "Who"},
        "born": {
            "anyOf": [{"type": "string", "format": "date"}, {"type": "null"}],
            "default": None,
        },
        "height": {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 10},
        "first": {"allOf": [{"$ref": "#/$defs/Pet"}], "description": "The oldest"},
    },
    "required": ["name"],
    "$defs": {"Pet": {"enum": ["cat", "dog"], "type": "string"}},
}
DOUBLING = "root ::= r40\nr0 ::= [a-z]\n" + "".join(f"r{i + 1} ::= r{i} r{i}\n" for i in range(40))


@pytest.mark.parametrize(
    ("kind", "grammar"),
    [
        ("regex", r"(\d{1,3}\.){3}\d{1,3} \p{L}+"),
        ("regex", "(?i)yes|no|[a-z]{5}"),
        ("choice", "yes"),
        ("json_schema", "$$ANY$$"),
        ("json_schema", PYDANTIC),
        ("structural_tag", in_tag(PYDANTIC)),
        ("ebnf_grammar", 'root ::= [0-9\\U0010FFFF] | "(" root "+" root ")"'),
        ("ebnf_grammar", 'root ::= word " " word\nword ::= [a-z]+'),
    ],
)
def test_an_ordinary_grammar_is_small(kind, grammar):
    assert is_small(kind, grammar)


@pytest.mark.parametrize(
    ("kind", "grammar"),
    [
        ("regex", r"\pL" * 1000),
        ("regex", "(?si)" + r"[\x00-\x{10FFFF}]" * 100),
        ("ebnf_grammar", 'root ::= "a"{1, 100000000} root?'),
        ("regex", "a?" * 4000),
        ("ebnf_grammar", 'x ::= "a"?\nroot ::= ' + "x " * 4000 + "root?"),
        ("ebnf_grammar", DOUBLING),
        ("structural_tag", in_tag({"maxItems": 10**9})),
        ("json_schema", {"minimum": 1e-300, "maximum": 1e300}),
        ("json_schema", {"pattern": r"\pL" * 1000}),
        ("json_schema", {"patternProperties": {"a": {}}}),
        ("json_schema", {"allOf": [{}, {}]}),
        ("json_schema", {"$ref": "#/default", "default": {"maxItems": 10**9}}),
        ("json_schema", {"$ref": "#/$defs/a", "$defs": {"a": {"maxItems": 10**9}}}),
        ("json_schema", {"$ref": "#/$defs/a", "type": "object", "$defs": {"a": {}}}),
        ("json_schema", nested(lambda inner: {"items": inner, "anyOf": [{}, {}]})),
        ("json_schema", nested(lambda inner: {"items": inner, "type": ["array", "array"]})),
        ("json_schema", nested(lambda inner: {"additionalProperties": inner, "required": ["a"]})),
        ("json_schema", {"properties": 7}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_short_grammar_that_can_be_costly_is_not_small(kind, grammar):
    # Preparing makes most of these schemas plain, but the estimate must not count on that.
    assert not (is_small_unprepared(grammar) if kind == "json_schema" else is_small(kind, grammar))


@pytest.mark.parametrize("count", [100, 16_000])
def test_a_long_run_of_optional_parts_makes_long_steps(count):
    pattern = "xy" + "a?" * count
    schema = {"oneOf": [{"description": 'a "b"?', "pattern": pattern}]}
    for kind, text in [("regex", pattern), ("json_schema", json.dumps(schema))]:
        assert cost.has_short_steps(translate(kind, text)[0]) == (count == 100)
