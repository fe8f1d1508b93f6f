"""Generated schemas: if one is served, no sample dies and every finished output validates."""

import json
import random

import pytest

from sglang_ref_server.grammar import GrammarError
from sglang_ref_server.grammar.schema import accounted

from .outputs import compiled, samples, validator

TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
VALUES = [None, True, False, 0, 1, 2, 1.5, "", "a", "b", "ab", [], [1], [1, 1], {}, {"a": 1}]
# Python's `$` also matches before a last newline, so these patterns end otherwise.
PATTERNS = ["^a", "b", "^[ab]{2}", "^(?!a)", "^(?=.*b)a", "^(a|b0)", ""]
NAMES = ["a", "b", "ab"]


def generate(draw, depth, may_refer=False):
    if draw.random() < 0.08:
        return draw.random() < 0.7
    if may_refer and draw.random() < 0.08:
        return {"$ref": "#"}

    def member():
        return generate(draw, depth - 1, True)

    def part():
        return generate(draw, depth - 1)

    def some(options):
        return draw.sample(options, draw.randint(1, min(3, len(options))))

    def counts(*keys):
        return dict.fromkeys(keys, lambda: draw.randint(0, 3))

    plain = {
        "type": lambda: some(TYPES),
        "enum": lambda: some(VALUES),
        "const": lambda: draw.choice(VALUES),
        "multipleOf": lambda: draw.choice([2, 3, 0.5]),
        "pattern": lambda: draw.choice(PATTERNS),
        "format": lambda: draw.choice(["date", "ipv4", "path"]),
        "required": lambda: some(NAMES),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {draw.choice(NAMES): some(NAMES)},
        **counts("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        **counts("minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains"),
        **counts("minProperties", "maxProperties"),
    }
    nesting = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [part() for _ in some(NAMES)]),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], part),
        **dict.fromkeys(["items", "contains", "unevaluatedItems"], member),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], member),
        "prefixItems": lambda: [member() for _ in some(NAMES)],
        "properties": lambda: {name: member() for name in some(NAMES)},
        "patternProperties": lambda: {each: member() for each in some(PATTERNS[1:])},
        "dependentSchemas": lambda: {draw.choice(NAMES): part()},
    }
    keys = some(list(plain)) + (some(list(nesting)) if depth > 0 else [])
    schema = {key: (plain | nesting)[key]() for key in keys}
    if "if" in schema:
        schema |= {"then": part(), "else": part()}
    if draw.random() < 0.5:
        schema["type"] = draw.choice([*TYPES, *TYPES[-2:] * 3])
    return schema


def check(seeds, kind):
    served = 0
    for seed in seeds:
        draw = random.Random(seed)
        schema = generate(draw, draw.randint(1, 3))
        try:
            with accounted() as work:
                start = compiled(schema, kind)
        except GrammarError:
            continue
        texts = samples(start, 6, 150)
        for text in [] if work.unenforced else texts:
            assert validator(schema).is_valid(json.loads(text)), (seed, schema, text)
        served += bool(texts) and not work.unenforced
    assert served > len(seeds) / 2


@pytest.mark.parametrize("kind", ["json_schema", "closed_json_schema"])
@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)])
def test_what_is_served_validates(seeds, kind):
    check(seeds, kind)
