import pytest

from sglang_ref_server.grammar import GrammarError, lark

WIDE = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(1001)}}
DEFINITIONS = {"$defs": {"a/b": WIDE | {"$anchor": "wide"}, "small": {"type": "null"}}}


def test_a_definition_that_nothing_names_may_be_too_wide():
    assert lark.json_schema(DEFINITIONS | {"$ref": "#/$defs/small"}).startswith("%json")


@pytest.mark.parametrize("reference", ["#/$defs/a~1b", "#/$defs/%61~1b", "#wide"])
def test_a_definition_that_is_named_may_not(reference):
    with pytest.raises(GrammarError, match="1001 optional properties"):
        lark.json_schema(DEFINITIONS | {"$ref": reference})
