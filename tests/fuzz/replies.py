"""Generate streams of any schema: a plausible one, then edited, reordered or damaged."""

import importlib
import json

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

SCHEMAS = {
    "sglang": "sglang.sglang_scheduler_pb2",
    "sglang-smg": "sglang_smg.sglang_scheduler_pb2",
    "sglang-0.5.6": "sglang_0_5_6.sglang_scheduler_pb2",
    "sglang-0.5.3rc2": "sglang_0_5_3rc2.sglang_scheduler_pb2",
    "sglang-0.5.3rc0": "sglang_0_5_3rc0.sglang_scheduler_pb2",
    "vllm": "vllm.vllm_engine_pb2",
    "sglang-api-v1": "sglang_api_v1.sglang_api_v1_pb2",
    "vllm-native": "vllm_native.vllm_native_pb2",
}
HTTP = "sglang-http"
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
    Field.CPPTYPE_UINT32: st.integers(0, 4) | st.sampled_from([400, 499, 2**32 - 1]),
    Field.CPPTYPE_INT64: st.integers(-2, 4) | st.sampled_from([-(2**63), 2**63 - 1]),
    Field.CPPTYPE_UINT64: st.integers(0, 4) | st.just(2**64 - 1),
    Field.CPPTYPE_ENUM: st.integers(0, 4),
    Field.CPPTYPE_DOUBLE: st.floats(),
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


def _frames(draw, schema):
    """A sample of sglang.api.v1, in cumulative frames or in deltas."""

    def entries(ids):
        return {"entries": [{"token_id": i, "logprob": -0.5, "text": "a"} for i in ids]}

    def scores(side, ids):
        rows = [{"row": entries([i, 1])} for i in ids]
        named = {f"{side}_top_logprobs": rows, f"{side}_token_ids_logprobs": rows}
        return {f"{side}_token_logprobs": entries(ids), **named}

    is_cumulative, so_far, items = draw(st.booleans()), [], []
    for piece in draw(st.lists(_IDS, min_size=1, max_size=4)):
        so_far = so_far + piece
        ids = so_far if is_cumulative else piece
        meta = {"prompt_tokens": 3, "completion_tokens": len(so_far)}
        meta |= scores("output", ids) | scores("input", [3, 4, 5])
        frame = {"text": "".join(map(chr, ids)), "output_ids": {"ids": ids}, "meta_info": meta}
        items.append(schema.GenerateStreamItem(frame=frame))
    ending = draw(st.sampled_from(["length", "stop", "abort", "error"]))
    if ending == "error":
        items.append(schema.GenerateStreamItem(error={"error": {"code": 499}}))
    else:
        getattr(items[-1].frame.meta_info.finish_reason, ending).SetInParent()
    return items


def _deltas(draw, schema):
    """A sample of vllm.Inference."""

    def scores(ids):
        rows = [{"tokens": [{"id": i, "logprob": -0.5}, {"id": 1, "logprob": -2}]} for i in ids]
        return {"token_ids": ids, "logprobs": [-0.5] * len(ids), "candidate_tokens": rows}

    pieces = draw(st.lists(_IDS, min_size=1, max_size=4))
    outputs = [scores(piece) | {"text": "".join(map(chr, piece))} for piece in pieces]
    outputs[-1]["finish_info"] = {"finish_reason": draw(st.sampled_from(["LENGTH", "STOP"]))}
    opening = schema.GenerateResponse(prompt_info=scores([3, 4, 5]) | {"num_prompt_tokens": 3})
    return [opening, *(schema.GenerateResponse(outputs=each) for each in outputs)]


_ONE_SAMPLE = {"sglang-api-v1": _frames, "vllm-native": _deltas}  # Each call gets the same stream.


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


def _json_frames(draw):
    """A sample of /generate, in cumulative frames or in deltas."""

    def scores(side, ids):
        rows = [[[-0.5, i, "a"], [None, 1, None]] for i in ids]
        named = {f"{side}_top_logprobs": rows, f"{side}_token_ids_logprobs": rows}
        return {f"{side}_token_logprobs": [row[0] for row in rows], **named}

    is_cumulative, so_far, frames = draw(st.booleans()), [], []
    for piece in draw(st.lists(_IDS, min_size=1, max_size=4)):
        so_far = so_far + piece
        ids = so_far if is_cumulative else piece
        meta = {"prompt_tokens": 3, "completion_tokens": len(so_far), "finish_reason": None}
        meta |= scores("output", ids) | scores("input", [3, 4, 5])
        frames.append({"text": "".join(map(chr, ids)), "output_ids": ids, "meta_info": meta})
    ending = draw(st.sampled_from(["length", "stop", "abort", "error"]))
    if ending == "error":
        frames.append({"error": {"code": 499, "message": ""}})
    else:
        meta["finish_reason"] = {"type": ending, "matched": 2, "status_code": None}
        meta |= {"hidden_states": [[[1.0]], [2.0]], "weight_versions": [{"version": "a"}]}
    return json.loads(json.dumps(frames))  # No two places share a list.


def _edit_json(draw, value):
    """Replace or remove one value, at any depth."""
    if not value:
        return
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if isinstance(value[key], dict | list) and (choice := draw(st.integers(0, 5))) < 5:
        return _edit_json(draw, value[key]) if choice else value.pop(key)
    scalars = st.one_of(st.none(), _TEXT, *_SCALARS.values())
    value[key] = draw(scalars | st.lists(scalars, max_size=3) | st.builds(dict))


def _bodies(draw):
    frames = _json_frames(draw)
    for _ in range(draw(st.integers(0, 3))):
        _edit_json(draw, draw(st.sampled_from(frames)))
    return [json.dumps(frame).encode() for frame in frames]


def _messages(draw, protocol, n):
    schema = importlib.import_module(f"sglang_scheduler.proto.{SCHEMAS[protocol]}")
    if protocol in _ONE_SAMPLE:
        messages = _ONE_SAMPLE[protocol](draw, schema)
    else:
        messages = [each for i in range(n) for each in _sample(draw, schema.GenerateResponse, i)]
    for _ in range(draw(st.integers(0, 3))):
        _edit(draw, draw(st.sampled_from(messages)))
    return [message.SerializeToString() for message in messages]


@st.composite
def streams(draw, protocol, n):
    """The bytes of each message."""
    sent = _bodies(draw) if protocol == HTTP else _messages(draw, protocol, n)
    damaged = st.sampled_from(sent).flatmap(lambda m: st.integers(0, len(m)).map(lambda k: m[:k]))
    anything = st.lists(st.sampled_from(sent) | damaged | st.binary(max_size=12), max_size=6)
    return draw(st.just(sent) | st.just(list(sent)) | st.permutations(sent) | anything)
