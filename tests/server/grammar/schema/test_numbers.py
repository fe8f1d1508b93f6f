"""Bounds and constants that llguidance would get wrong, or refuse, if it had them as they are."""

import json

import pytest

from .outputs import accepts, compiled, samples, validator

INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "allowed", "banned"),
    [
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5}, [0.5, 0.25, 0.1, 0.001], [0, 0.0, 0.6]),
        (NUMBER | {"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, [1.01, 1.4], [1, 1.0, 1.5]),
        (NUMBER | {"exclusiveMinimum": 100, "maximum": 100.5}, [100.1], [100, 100.0]),
        (NUMBER | {"minimum": -0.5, "exclusiveMaximum": 0}, [-0.5, -0.01], [0, -0.0]),
        (NUMBER | {"minimum": -2.5, "exclusiveMaximum": -2}, [-2.5, -2.1], [-2, -2.0]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 0.5, "multipleOf": 0.25}, [0.25], [0, 0.3]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 0, 2**62], [2**63]),
        (NUMBER | {"minimum": -3.4e38, "maximum": 3.4e38}, [-1.5, 0, 10**18], [10**39]),
        (NUMBER | {"maximum": 1.7e308}, [-1.5, 7], []),
        (INTEGER | {"exclusiveMinimum": 1e18}, [2 * 10**18], [10**18]),
        (NUMBER | {"maximum": -1e18}, [-2 * 10**18], [0]),
        ({"enum": [10**16, 2**60, 10**20]}, [10**16, 2**60, 10**20], [10**16 + 1]),
    ],
    ids=json.dumps,
)
def test_a_number_keeps_to_its_schema(schema, allowed, banned):
    start = compiled(schema)
    assert [each for each in allowed + banned if accepts(start, each)] == allowed
    texts = samples(start, 5)
    assert texts and all(validator(schema).is_valid(json.loads(text)) for text in texts), texts
