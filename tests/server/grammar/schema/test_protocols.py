"""What each protocol makes of a schema. The engines' refusals are as they answered."""

import dataclasses
import json

import pytest

from sglang_ref_server.grammar import GrammarError, compiler, lark
from sglang_ref_server.rpc.sglang_api import dialects as sglang_api
from sglang_ref_server.rpc.vllm_native import dialects as vllm_native
from sglang_ref_server.worker.generation.params import SGLANG, VLLM, Grammar
from tests.support.workers import bare_worker, failure, generate, in_event_loop, outcomes, read

from .outputs import compiled, validator

STRING, FLAG = {"type": "string"}, {"type": "boolean"}
CLOSING = dataclasses.replace(SGLANG, closes_schemas=True)


def has(name):
    return {"type": "object", "properties": {name: STRING}, "required": [name]}


SCHEMAS = {
    "oneOf": {"oneOf": [has("path"), has("url")]},
    "propertyNames": {"type": "object", "propertyNames": {"enum": ["red", "green"]}},
    "record": {"type": "object", "propertyNames": STRING, "additionalProperties": FLAG},
    "unevaluatedProperties": has("path") | {"unevaluatedProperties": False},
    "look-ahead": STRING | {"pattern": "^(?!0)[0-9]+$"},
    "not": STRING | {"not": {"const": "none"}},
    "if": {"if": has("path"), "then": has("mode")},
    "dependentRequired": {"type": "object", "dependentRequired": {"path": ["mode"]}},
    "multipleOf": {"type": "integer", "multipleOf": 2},
    "url": STRING | {"format": "uri", "minLength": 1},
    "path": STRING | {"format": "path"},
    "contains": {"type": "array", "contains": {"const": 1}},
    "uniqueItems": {"type": "array", "items": STRING, "uniqueItems": True},
}
NO_ENGINE_HAS = {"path", "contains", "uniqueItems"}


async def texts(worker, schema, semantics=SGLANG, **given):
    grammar = Grammar("json_schema", "json_schema", json.dumps(schema))
    replies = await read(generate(worker, "r", grammar=grammar, semantics=semantics, **given))
    return [bytes(ids[:-1]) for _, ids in outcomes(replies).values()]


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        ("json_schema", {"uniqueItems"}),
        ("closed_json_schema", set()),
        (VLLM.schema_kind, NO_ENGINE_HAS),
        (vllm_native.DEFAULT.semantics.schema_kind, NO_ENGINE_HAS | {"multipleOf", "url"}),
        (
            sglang_api.DEFAULT.semantics.schema_kind,
            NO_ENGINE_HAS | {"multipleOf", "url", "not", "if", "dependentRequired"},
        ),
    ],
)
def test_each_refuses_its_own_schemas(kind, refused):
    for name, schema in SCHEMAS.items():
        if name in refused:
            with pytest.raises(GrammarError, match=r" at # (cannot be enforced|is not supported)"):
                compiled(schema, kind)
        else:
            assert not compiled(schema, kind).must_end


@pytest.mark.parametrize("name", ["path", "password", "binary", "uuid4", "base64", "starts_with"])
def test_a_format_outside_the_standard_changes_nothing(name):
    assert lark.json_schema(STRING | {"format": name}) == lark.json_schema(STRING)


@in_event_loop
async def test_a_property_that_a_pattern_also_names_leaves_no_dead_end():
    schema = {"type": "object", "properties": {"qty": FLAG}, "required": ["qty"]}
    schema |= {"additionalProperties": False, "patternProperties": {"^qty$": FLAG}}
    async with bare_worker() as worker:
        outputs = await texts(worker, schema, n=10, seed=0, max_new_tokens=200)
    assert len(outputs) == 10 and all(validator(schema).is_valid(json.loads(t)) for t in outputs)


@pytest.mark.parametrize("fuel", [compiler._SMALL_FUEL, 0], ids=["on a thread", "in a child"])
@in_event_loop
async def test_a_stand_in_logs_what_our_own_protocol_refuses(caplog, monkeypatch, fuel):
    monkeypatch.setattr(compiler, "_SMALL_FUEL", fuel)
    schema = SCHEMAS["uniqueItems"]
    async with bare_worker() as worker:
        error = await failure(texts(worker, schema))
        assert error.message.startswith("json_schema: uniqueItems at # cannot be enforced: ")
        error = await failure(texts(worker, schema, VLLM))
        assert error.message.startswith("json_schema: uniqueItems at # is not supported by the")
        assert "uniqueItems" not in caplog.text
        assert await texts(worker, schema, CLOSING, max_new_tokens=2)
    assert "without enforcing ['uniqueItems at #']" in caplog.text
