"""Each keyword: what stays allowed, what is ruled out, and what is refused by name."""

import json
import re

import pytest

from sglang_ref_server.grammar import GrammarError, lark
from sglang_ref_server.grammar.schema import TooMuchWork, accounted
from sglang_ref_server.grammar.schema.formats import FORMATS

from .outputs import accepts, compiled, samples, validator

STRING, INTEGER, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
OBJECT, ARRAY = {"type": "object"}, {"type": "array"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ABC = OBJECT | {"properties": dict.fromkeys("abc", INTEGER), "additionalProperties": False}
# pydantic 2.12 writes these for a Decimal, and for one of five digits with two after the point.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
MONEY = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def has(name, schema=STRING):
    return OBJECT | {"properties": {name: schema}, "required": [name]}


def matching(pattern):
    return STRING | {"pattern": pattern}


def short(value):
    return json.dumps(value)[:50]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING | {"format": "path", "x-order": 1, "discriminator": {}, "$vocabulary": {}}, ["a"]),
        (STRING | {"contentMediaType": "a/b", "contentSchema": {"not": 7}}, ["a", 1]),
        (STRING | {"x-guidance": {"lenient": True}, "nullable": True}, ["a", None]),
        ({"oneOf": [has("a"), has("b")]}, [{"a": ""}, {"b": ""}, {"a": "", "b": ""}, {}]),
        ({"oneOf": [has("a", {"const": n}) for n in range(9)]}, [{"a": 8}, {"a": 9}]),
        (INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 3, 5, 6]),
        ({"oneOf": [matching("^a"), matching("b$")]}, ["a", "b", "ab", "c"]),
        (OBJECT | {"propertyNames": {"enum": ["a", "b"]}}, [{}, {"a": 1, "b": 2}, {"c": 1}]),
        (OBJECT | {"propertyNames": {"maxLength": 2}}, [{"ab": 1}, {"abc": 1}]),
        (OBJECT | {"propertyNames": {"format": "ipv4"}}, [{"1.2.3.4": 1}, {"1": 1}]),
        (
            has("ab") | {"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 64}},
            [{"ab": "", "c": 1}, {"ab": "", "C": 1}, {"ab": "", "c" * 65: 1}],
        ),
        (
            OBJECT | {"patternProperties": {"^a": INTEGER, "b": {"minimum": 1}}},
            [{"a": 0}, {"ab": 0}, {"ab": 1}, {"ab": ""}, {"b": ""}, {"c": None}],
        ),
        (
            has("qty", FLAG)
            | {"patternProperties": {"^qty$": FLAG}, "additionalProperties": False},
            [{"qty": True}, {"qty": True, "q": True}],
        ),
        (
            {"allOf": [ABC, {"patternProperties": {"^[cd]": {"minimum": 1}}}]},
            [{"a": 0, "c": 1}, {"c": 0}, {"d": 1}],
        ),
        (STRING | {"not": {"enum": ["none", "no"]}}, ["non", "none", "no", "nones", ""]),
        ({"type": "number", "not": {"const": 0}}, [-1, 0, 0.5]),
        ({"not": {"type": ["null", "object"]}}, [None, {}, 1, "a", []]),
        (ABC | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}]),
        (
            ABC | {"if": has("a", {"const": 1}), "then": has("b", {}), "else": has("c", {})},
            [{"a": 1, "b": 0}, {"a": 1, "c": 0}, {"a": 2, "c": 0}, {"c": 0}, {}],
        ),
        (ABC | {"dependentRequired": {"a": ["c"]}}, [{"a": 1}, {"a": 1, "c": 1}, {"b": 1}]),
        (ABC | {"dependentSchemas": {"a": has("b", {"const": 2})}}, [{"a": 1, "b": 2}, {"a": 1}]),
        (ABC | DRAFT_7 | {"dependencies": {"a": ["c"]}}, [{"a": 1}, {"a": 1, "c": 1}]),
        (ABC | {"minProperties": 2}, [{"a": 1}, {"b": 1, "c": 1}, dict.fromkeys("abc", 1)]),
        (ABC | {"maxProperties": 2}, [{}, {"a": 1, "c": 1}, dict.fromkeys("abc", 1)]),
        (has("a") | {"maxProperties": 2}, [{"a": "", "b": 1}, {"a": "", "b": 1, "c": 1}]),
        (
            {"oneOf": [has("a"), has("b")], "unevaluatedProperties": False},
            [{"a": ""}, {"b": ""}, {"a": "", "c": 1}],
        ),
        (ARRAY | {"prefixItems": [STRING], "unevaluatedItems": FLAG}, [["", True], ["", 1]]),
        (ARRAY | {"items": {"enum": [1, True, "a"]}, "uniqueItems": True}, [[True, 1], [1, 1]]),
        (ARRAY | {"items": {"enum": [*range(10)]}, "uniqueItems": True}, [[0, 4, 9], [4, 4]]),
        (ARRAY | {"uniqueItems": True, "maxItems": 1}, [["a"], [1, 2]]),
        (ARRAY | {"uniqueItems": False}, [[1, 1]]),
        (ARRAY | {"contains": {"const": 1}}, [[1], [0, 0, 1, 2], [0], []]),
        (ARRAY | {"contains": FLAG, "maxContains": 1}, [[0, True], [True, True]]),
        ({"allOf": [{"multipleOf": 4}, INTEGER | {"multipleOf": 6}]}, [12, 4, 6]),
        (INTEGER | DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1, 2]),
        (ARRAY | DRAFT_7 | {"items": [STRING], "additionalItems": FLAG}, [["", True], ["", ""]]),
        ({"$id": "urn:a", "$ref": "#b", "$defs": {"b": FLAG | {"$anchor": "b"}}}, [True, 1]),
        ({"$id": "http://a/b", "$ref": "c", "$defs": {"b": FLAG | {"$id": "c"}}}, [True, 1]),
        (OBJECT | {"properties": {"a": has("b", {"$ref": "#/properties/a"})}}, [{}, {"a": {}}]),
        ({"enum": [{"a": [1]}, {"a": [2, 2]}], "properties": {"a": {"maxItems": 1}}}, [{"a": [1]}]),
        (matching("^(?!0)[0-9]+$"), ["10", "01"]),
        (matching("x(^a|b)(c$|d)e?"), ["xac", "xbc", "xbce", "xbde"]),
        (matching("^{a}$"), ["{a}", "a"]),
        (
            has("a")
            | {"patternProperties": {"^[a-z]{1,255}$": STRING}, "additionalProperties": False},
            [{"a": "", "b" * 255: ""}, {"a": "", "b" * 256: ""}, {"a": "", "b": 1}],
        ),
        (
            has("a") | {"patternProperties": {"^.{2,5000}$": FLAG}, "additionalProperties": False},
            [{"a": "", "bb": True}, {"a": "", "b": True}, {"a": "", "bb": 1}],
        ),
        (INTEGER | {"minimum": 2**54 + 1}, [2**54, 2**55]),
        (
            ABC
            | {
                "allOf": [
                    {"if": {"properties": {"a": {"const": n}}}, "then": has("b", {"minimum": n})}
                    for n in range(20)
                ]
            },
            [{"a": 17, "b": 17}, {"a": 17, "b": 16}, {"a": 20}, {"b": 18}, {"b": 19}],
        ),
        (matching(DECIMAL), ["-1.50", ".5", "", "-", "+."]),
        (matching(MONEY), ["123.45", "0.1"]),
        (matching(ZOD_EMAIL), ["a.b@c.de", ".a@c.de", "a..b@c.de"]),
        (matching(r"^(?=.*[A-Z])(?=.*\d).{8,20}$"), ["abcdefG1", "abcdefg1", "aG1"]),
        (matching("(^a|b)c"), ["ac", "xac", "xbc"]),
        (STRING | {"format": "date"}, ["2024-02-29", "2023-02-29", "1900-02-29", "0000-01-01"]),
        ({"enum": ["2024-01-01", "x"], "format": "date"}, ["2024-01-01", "x"]),
    ],
    ids=short,
)
def test_a_served_schema_agrees_with_jsonschema(schema, values):
    start, oracle = compiled(schema), validator(schema)
    assert [each for each in values if accepts(start, each)] == [*filter(oracle.is_valid, values)]
    for text in samples(start, 5, 100):
        assert oracle.is_valid(json.loads(text)), text


def test_a_keyword_for_another_type_is_not_even_read():
    assert accepts(compiled(has("a", STRING | {"required": True})), {"a": ""})


def test_a_long_chain_of_references_is_followed():
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2000)}
    assert accepts(compiled({"$ref": "#/$defs/0", "$defs": links | {"2000": FLAG}}), True)


@pytest.mark.slow
def test_an_enum_of_arrays_is_not_counted_as_ways_to_begin():
    assert '"enum": [[0], [1], ' in lark.json_schema({"enum": [[i] for i in range(2001)]})


def test_a_pattern_may_name_a_unicode_category():
    start = compiled(has("é") | {"patternProperties": {r"^\p{Lu}": FLAG}})
    assert accepts(start, {"é": "", "É": True}) and not accepts(start, {"é": "", "É": ""})


@pytest.mark.parametrize("name", FORMATS)
def test_each_standard_format_gives_valid_values_and_names(name):
    for schema in (STRING | {"format": name}, OBJECT | {"propertyNames": {"format": name}}):
        texts = samples(compiled(schema), 8)
        assert texts and all(validator(schema).is_valid(json.loads(text)) for text in texts)


REFUSED = [
    (
        has("a/b", ARRAY | {"items": STRING, "uniqueItems": True}),
        "uniqueItems at #/properties/a~1b",
    ),
    (ARRAY | {"items": {"enum": [*range(11)]}, "uniqueItems": True}, "uniqueItems at #"),
    ({"type": ["integer", "null"], "not": INTEGER | {"multipleOf": 2}}, "not at #"),
    ({"properties": {"a": {"oneOf": [INTEGER, {"type": "number"}]}}}, "oneOf at #/properties/a"),
    ({"$ref": "#/$defs/a", "$defs": {"a": matching(r"(a)\1")}}, "pattern at #/$defs/a"),
    ({"const": 2**63 + 1}, "const at #"),
    (INTEGER | {"minimum": 1e20}, "minimum at #"),
    ({"type": "number", "minimum": -1e21, "maximum": -1e20}, "maximum at #"),
    (matching("^a{,3}$"), "pattern at #"),
    (matching("(?<=a)b"), "pattern at #"),
    (matching("(?=.*a.{7}$)"), "pattern at #"),
    (has("a") | {"patternProperties": {r"\ba": FLAG}}, "patternProperties at #"),
    ({"items": {"$dynamicRef": "#a"}}, "$dynamicRef at #/items"),
    (
        {"properties": dict.fromkeys("abcdefghijklmnop", FLAG), "maxProperties": 8},
        "maxProperties at #",
    ),
]


@pytest.mark.parametrize(("schema", "keyword"), REFUSED, ids=short)
def test_what_cannot_be_enforced_is_refused_but_a_stand_in_reports_it(schema, keyword):
    with pytest.raises(GrammarError, match=re.escape(f"{keyword} cannot be enforced: ")):
        compiled(schema)
    with accounted() as work:
        assert samples(compiled(schema, "closed_json_schema"), 5)
    assert work.unenforced == [keyword]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"items": {"minLength": -1}}, "minLength at #/items must be a whole number"),
        ({"properties": {"a": 7}}, "the schema at #/properties/a must be an object"),
        ({"type": "text"}, "type at # must be one of"),
        ({"$ref": "https://example.com/a"}, "$ref at # names 'https://example.com/a'"),
        ({"allOf": [{"$ref": "#"}]}, "$ref at #/allOf/0 leads back to itself"),
        ({"not": {"$ref": "#"}}, "not at #"),
        (has("a", {"$ref": "#"}), "Unsatisfiable"),
        ({"oneOf": [STRING, STRING]}, "Unsatisfiable"),
    ],
    ids=short,
)
def test_a_faulty_schema_is_told_its_fault(schema, words):
    with pytest.raises(GrammarError, match=re.escape(words)):
        compiled(schema)


def test_closing_does_not_make_branches_of_one_of_disjoint():
    either = {
        "oneOf": [
            OBJECT | {"properties": {"a": FLAG}},
            has("b") | {"properties": {"a": FLAG, "b": FLAG}},
        ]
    }
    start = compiled(either, "closed_json_schema")
    assert accepts(start, {"a": True}) and not accepts(start, {"a": True, "b": True})


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [has(f"a{i}"), has(f"b{i}")]} for i in range(40)]},
        {
            "$ref": "#/$defs/40",
            "$defs": {"0": FLAG}
            | {str(i + 1): {"allOf": [{"$ref": f"#/$defs/{i}"}] * 2} for i in range(40)},
        },
        {"not": {"oneOf": [{"minimum": i} for i in range(1000)]}},
        matching("(?=.*a.{30}$)"),
        {"enum": ["a" * 20_000], "pattern": "^(a*)*b"},
        ARRAY | {"contains": FLAG, "minContains": 1000},
        has("a") | {"patternProperties": {r"\p{L}": FLAG}},
    ],
    ids=short,
)
def test_a_costly_schema_runs_out_of_fuel(schema):
    with pytest.raises(TooMuchWork), accounted(5000):
        lark.json_schema(schema)
