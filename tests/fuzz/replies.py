"""Generate streams of any schema: a plausible one, then edited, reordered or damaged."""

import importlib

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

SCHEMAS = {
    "sglang": "sglang.sglang_scheduler_pb2",
    "sglang-smg": "sglang_smg.sglang_scheduler_pb2",
    "sglang-0.5.6": "sglang_0_5_6.sglang_scheduler_pb2",
    "sglang-0.5.3rc2": "sglang_0_5_3rc2.sglang_scheduler_pb2",
    "sglang-0.5.3rc0": "sglang_0_5_3rc0.sglang_scheduler_pb2",
    "vllm": "vllm.vllm_engine_pb2",
}
_FIRST_BYTE = 6  # The id of byte 0 in the tests' byte-fallback vocabulary.
_PIECES = ("a", " b", "é", "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]")
_PIECES += ('{"name": "f", "arguments": ', '{"a": NaN}', "{}", "}", "[", '"', "\\ud800")
_IDS = st.lists(st.integers(0, 270), max_size=3) | st.sampled_from(
    [[_FIRST_BYTE + byte for byte in piece.encode()] for piece in _PIECES]
)
_LONG_NUMBER = f"the prompt has {'9' * 5000} tokens, but the limit is 1"
_TEXT = st.sampled_from(
    ["", "stop", "length", "abort", "error", "400", "503", _LONG_NUMBER]
) | st.text(max_size=4)
_SCALARS = {
    Field.CPPTYPE_INT32: st.integers(-2, 4) | st.sampled_from([-(2**31), 2**31 - 1]),
    Field.CPPTYPE_UINT32: st.integers(0, 4) | st.just(2**32 - 1),
    Field.CPPTYPE_FLOAT: st.floats(width=32),
    Field.CPPTYPE_BOOL: st.booleans(),
}


def _logprobs(ids):
    rows = [{"token_ids": [i, 1], "values": [-0.5, -2]} for i in ids]
    return {"token_ids": ids, "token_logprobs": [-0.5] * len(ids), "top_logprobs": rows}


def _sample(draw, response, index):
    pieces = draw(st.lists(_IDS, max_size=4))
    ids = [i for piece in pieces for i in piece]
    if "token_id" in response().chunk.DESCRIPTOR.fields_by_name:  # A chunk has one token.
        chunks = [response(chunk={"token_id": i, "completion_tokens": 1}) for i in ids[:-1]]
        return [*chunks, response(complete={"output_ids": ids[-1:]})]
    bodies = [("chunk", {"token_ids": p, "output_logprobs": _logprobs(p)}) for p in pieces]
    end = {"output_ids": ids, "completion_tokens": len(ids), "output_logprobs": _logprobs(ids)}
    end["input_logprobs"] = _logprobs([3, 4, 5]) | {"token_logprobs": [{}, {"value": -1}, {}]}
    end["finish_reason"] = draw(st.sampled_from(["length", "stop"]))
    bodies = [*bodies[: draw(st.sampled_from([None, 0]))], ("complete", end)]
    return [response(**{kind: body | {"index": index}}) for kind, body in bodies]


def _edit(draw, message):
    """Change one field, at any depth."""
    fields = [field for field, _ in message.ListFields()] * 3 + list(message.DESCRIPTOR.fields)
    if not fields:
        return
    field = draw(st.sampled_from(fields))
    value = getattr(message, field.name)
    is_list = hasattr(value, "extend")
    scalars = _TEXT if field.type == Field.TYPE_STRING else _SCALARS.get(field.cpp_type)
    if field.message_type and draw(st.integers(0, 5)) < 5 and hasattr(value, "MergeFrom"):
        if is_list:
            _edit(draw, value[-1] if value and draw(st.booleans()) else value.add())
        elif hasattr(value, "ListFields") and not field.message_type.full_name.startswith("google"):
            _edit(draw, value)
    elif scalars is None:
        message.ClearField(field.name)
    elif is_list:
        value[draw(st.integers(0, len(value))) :] = draw(st.lists(scalars, max_size=2))
    else:
        setattr(message, field.name, draw(scalars))


@st.composite
def streams(draw, protocol, n):
    """The bytes of each message."""
    schema = importlib.import_module(f"sglang_scheduler.proto.{SCHEMAS[protocol]}")
    messages = [each for i in range(n) for each in _sample(draw, schema.GenerateResponse, i)]
    for _ in range(draw(st.integers(0, 3))):
        _edit(draw, draw(st.sampled_from(messages)))
    sent = [message.SerializeToString() for message in messages]
    damaged = st.sampled_from(sent).flatmap(lambda m: st.integers(0, len(m)).map(lambda k: m[:k]))
    anything = st.lists(st.sampled_from(sent) | damaged | st.binary(max_size=12), max_size=6)
    return draw(st.just(sent) | st.just(list(sent)) | st.permutations(sent) | anything)
