"""Requests of any schema: a valid one, with up to three fields anywhere in it made wild."""

import json
import math

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

from sglang_ref_server.checkpoint.tiny.tokenizer import VOCAB_SIZE

CONTEXT = 48
TOKEN = st.integers(0, VOCAB_SIZE - 1)
WORD = st.text("ab é中", min_size=1, max_size=3)


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


def tags(schema):
    structure = {"begin": "<a>", "schema": schema, "end": "</a>"}
    return json.dumps({"structures": [structure], "triggers": ["<a"]})


def json_values(keys, leaves):
    def grow(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)

    return st.recursive(leaves, grow, max_leaves=8)


SCHEMA = st.sampled_from([{"type": "integer"}, {"enum": ["a", 1]}, {"type": "object"}])
GRAMMAR = st.sampled_from(['root ::= "a" | "b" root', "root ::= [0-9]{2,4}"])
# By field name. A schema gets those that it has.
VALID = {
    **dict.fromkeys(("top_p", "min_p"), st.floats(0, 1, width=32)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), st.floats(-2, 2, width=32)),
    **dict.fromkeys(("max_new_tokens", "max_tokens"), st.integers(2, 12)),
    **dict.fromkeys(("min_new_tokens", "min_tokens"), st.integers(0, 2)),
    **dict.fromkeys(
        ("top_k", "top_logprobs_num", "logprobs", "prompt_logprobs"), st.integers(0, 5)
    ),
    **dict.fromkeys(("n", "stream_interval", "seed"), st.integers(0, 4)),
    **dict.fromkeys(("stop_token_ids", "token_ids_logprob"), st.lists(TOKEN, max_size=4)),
    **dict.fromkeys(("stream", "return_logprob", "ignore_eos", "no_stop_trim"), st.just(True)),
    **dict.fromkeys(("skip_special_tokens", "require_reasoning"), st.just(True)),
    **dict.fromkeys(("ebnf_grammar", "grammar"), GRAMMAR),
    "temperature": st.floats(0.125, 2, width=32),
    "repetition_penalty": st.floats(0.5, 2, width=32),
    "logprob_start_len": st.integers(-1, 0),
    "stop": st.lists(WORD, max_size=3),
    "regex": st.sampled_from(["[a-c]{1,5}", "(é|中)+x?", "a"]),
    "json_schema": SCHEMA.map(json.dumps),
    "structural_tag": SCHEMA.map(tags),
}

_KEYS = """type properties items enum const $ref anyOf allOf required minimum maxLength pattern
    format minItems structures triggers begin end schema content elements tags value json_schema
    sampling_seed priority cache_salt routed_experts_start_len remote_host remote_port
    do_remote_prefill"""
_NAMES = """object array string integer number # #/a structural_tag sequence or tag const_string
    triggered_tags any_text regex float32 bfloat16 int64 uint8 image pixel_values 0 7 07 -1 ٣"""
FLOAT = st.floats(width=32) | st.sampled_from(
    [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-45, 1e-6, 2e-6, -0.0, 1.0, 2.0, 100.0]
)
NAME = st.sampled_from(_NAMES.split())
JSON = json_values(
    st.sampled_from(_KEYS.split()),
    NAME | WORD | FLOAT | st.integers(-2, 2**40) | st.booleans() | st.none(),
)
TEXT = st.one_of(
    st.text(max_size=8),
    NAME,
    JSON.map(json.dumps),
    st.sampled_from(["\0", "\ufeff", "a\u0301\u202e", "x" * 1025, "data:image/png;base64,AA=="]),
)
_REGEX_PIECES = r"a é ( ) [ ] [^ * + ? | . \ \b {2} {0} {9,1} {99999} (?= ^ $ \x00 \xff"
_RULE_PIECES = r'root x "a" "" " ( ) [a-z] [^ ] * + | {2} {0,} \ # ::= <a>'
_REGEX = joined(*_REGEX_PIECES.split())
_RULES = joined(*_RULE_PIECES.split(), " ", "\nx ::= ")
WILD_BY_NAME = {
    "regex": _REGEX,
    "json_schema": JSON.map(json.dumps),
    "structural_tag": JSON.map(json.dumps) | JSON.map(tags),
    **dict.fromkeys(("ebnf_grammar", "grammar"), _RULES.map("root ::= ".__add__)),
}


def integers(low, high):
    edges = [-1, 0, 1, 20, 21, CONTEXT - 1, CONTEXT, VOCAB_SIZE - 1, VOCAB_SIZE, 1025, 2**31 - 1]
    return st.sampled_from([low, high, *(each for each in edges if each >= low)]) | st.integers(
        0, 9
    )


WILD_BY_TYPE = {
    Field.CPPTYPE_INT32: integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: integers(0, 2**64 - 1),
    Field.CPPTYPE_ENUM: st.integers(-1, 5),
    Field.CPPTYPE_FLOAT: FLOAT,
    Field.CPPTYPE_DOUBLE: FLOAT,
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_STRING: TEXT,
}


def wild(field):
    if field.type == Field.TYPE_BYTES:
        return st.binary(max_size=16)
    return WILD_BY_NAME.get(field.name, WILD_BY_TYPE[field.cpp_type])


def put(message, name, value):
    if isinstance(value, list):
        getattr(message, name)[:] = value
    else:
        setattr(message, name, value)


def fill(draw, message):
    names = [field.name for field in message.DESCRIPTOR.fields if field.name in VALID]
    for name in draw(st.lists(st.sampled_from(names), max_size=8, unique=True)) if names else ():
        put(message, name, draw(VALID[name]))


def spoil(draw, message):
    """Walks down the descriptors to one field."""
    if message.DESCRIPTOR.name == "Struct":
        return message.update({draw(st.sampled_from(_KEYS.split())): draw(JSON)})
    fields = list(message.DESCRIPTOR.fields)
    fields += [field for field in fields if field.name == "sampling_params"] * len(fields)
    field = draw(st.sampled_from(fields))
    inner, value = field.message_type, getattr(message, field.name)
    if inner is None:
        is_list = hasattr(value, "extend")
        size = draw(st.sampled_from([1, 1, 2, 5, CONTEXT - 1, 64])) if is_list else 0
        drawn = st.lists(wild(field), min_size=1, max_size=3).map(lambda few: (few * size)[:size])
        put(message, field.name, draw(drawn if is_list else wild(field)))
    elif inner.GetOptions().map_entry:
        key, item = inner.fields
        if item.message_type:
            spoil(draw, value[draw(NAME)])
        else:
            is_id = field.name == "logit_bias" and key.type == Field.TYPE_STRING
            value[draw(TOKEN.map(str) | NAME if is_id else wild(key))] = draw(wild(item))
    else:
        child = value.add() if hasattr(value, "add") else value
        for _ in range(1 if field.name == "sampling_params" else draw(st.integers(1, 3))):
            spoil(draw, child)


@st.composite
def requests(draw, kind, most_wild=3):
    message = kind(request_id="generated")
    length = draw(st.sampled_from([1, 2, 5, 16, 17, 33]))
    message.tokenized.input_ids[:] = (draw(st.lists(TOKEN, min_size=1, max_size=4)) * 33)[:length]
    fill(draw, message)
    if hasattr(message, "sampling_params"):
        fill(draw, message.sampling_params)
    for _ in range(draw(st.integers(0, most_wild))):
        spoil(draw, message)
    return message
