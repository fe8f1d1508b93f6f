"""Bodies for each HTTP route: a valid one, with up to three values anywhere in it made wild."""

import copy
import json
import re

from hypothesis import strategies as st

from tests.fuzz.messages import JSON, TEXT, TOKEN, VALID, WILD_BY_NAME, integers

_SAMPLING = {"max_new_tokens": 4, "temperature": 0.5}
_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 0}
_EXPERTS = {"return_routed_experts": True, "routed_experts_start_len": 1}
_FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1]}}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLS = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
_CHAT = [{"role": "user", "content": "a"}]
_LONG_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": _CALLS},
    {"role": "tool", "tool_call_id": "c", "content": "b"},
]
_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "integer"}}}
_TURN = {"id": "s", "rid": None, "offset": 0}
_TURN |= dict.fromkeys(("replace", "drop_previous_output", "share_history"), False)
_TENSORS = {"names": ["lm_head.weight"], "dtypes": ["float32"], "shapes": [[2, 2]]}
_GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}

# A route that is not listed here begins with an empty object.
SEEDS = {
    "/generate": [
        {"text": "ab", "sampling_params": _SAMPLING, "stream": True},
        {"input_ids": [5, 6], "sampling_params": _SAMPLING | {"n": 2}, **_LOGPROBS},
        {"text": ["a", "b"], "sampling_params": [_SAMPLING] * 2, "rid": ["x", "y"], **_LOGPROBS},
        {"input_ids": [[5], [6, 7]], "sampling_params": _SAMPLING | {"logit_bias": {"5": 1}}},
        {"text": "ab", "sampling_params": _SAMPLING, "session_params": _TURN},
        {"input_ids": [[5], [6, 7]], "sampling_params": _SAMPLING | {"n": 2}, **_EXPERTS},
    ],
    "/v1/chat/completions": [
        {"messages": _CHAT, "max_tokens": 4, "stream": True, "stream_options": {}},
        {"messages": _CHAT, "max_tokens": 4, "logprobs": True, "response_format": _FORMAT},
        {"messages": _LONG_CHAT, "max_tokens": 4, "tools": _TOOLS, "tool_choice": "required"},
        {"messages": _CHAT, "max_tokens": 4, "return_meta_info": True, **_EXPERTS},
    ],
    "/v1/completions": [
        {"prompt": "ab", "max_tokens": 4, "stream": True},
        {"prompt": [[5], [6, 7]], "max_tokens": 4, "logprobs": 2, "echo": True},
        {"prompt": [5, 6], "max_tokens": 4, "stream": True, **_EXPERTS},
    ],
    **dict.fromkeys(("/encode", "/classify"), ({"text": "ab"}, {"input_ids": [[5], [6, 7]]})),
    "/v1/embeddings": [{"input": "ab"}, {"input": [[5], [6, 7]]}],
    "/v1/rerank": [{"query": "a", "documents": ["b", "c"]}],
    "/v1/score": [{"query": "a", "items": ["b", "c"], "label_token_ids": [5, 6]}],
    "/parse_function_call": [{"text": "a", "tools": _TOOLS, "tool_call_parser": "hermes"}],
    "/separate_reasoning": [{"text": "<think>a</think>b", "reasoning_parser": "qwen3"}],
    **dict.fromkeys(
        ("/tokenize", "/v1/tokenize"), ({"prompt": ["a", "b"]}, {"messages": _LONG_CHAT})
    ),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), ({"tokens": [5]}, {"tokens": [[5], []]})),
    "/abort_request": [{"rid": "x"}],
    "/open_session": [{"capacity_of_str_len": 100}],
    "/close_session": [{"session_id": "other"}],
    "/add_external_corpus": [{"corpus_id": "c", "documents": ["abab"]}],
    "/remove_external_corpus": [{"corpus_id": "c"}],
    "/hicache/storage-backend": [{"hicache_storage_backend": "file"}],
    "/pause_generation": [{"mode": "retract"}],
    **dict.fromkeys(
        ("/release_memory_occupation", "/resume_memory_occupation"), ({"tags": ["kv_cache"]},)
    ),
    "/slow_down": [{"forward_sleep_time": 0.001}],
    "/load_lora_adapter": [{"lora_name": "a", "lora_path": "a"}],
    "/unload_lora_adapter": [{"lora_name": "a"}],
    "/update_weight_version": [{"new_version": "2"}],
    "/update_weights_from_disk": [{"model_path": "a"}],
    "/init_weights_update_group": [_GROUP],
    "/update_weights_from_distributed": [_TENSORS],
    "/get_weights_by_name": [{"name": "lm_head.weight", "truncate_size": 1}],
    "/weights_checker": [{"action": "checksum"}],
}

EDGES = (None, True, -1, 10**400, 1e308, "", "\0", [], [None], [[]], [10**400], {}, {"a": {}})
_SCALARS = st.one_of(
    integers(-(2**63), 2**64),
    st.sampled_from([10**400, -(10**400), 1e308, -1e308, 1e-320, 0.5, -0.0, 2.0, "1", "nan"]),
    st.booleans(),
    TEXT,
    TOKEN,
)
WILD = st.one_of(
    _SCALARS, _SCALARS, st.lists(_SCALARS | st.lists(_SCALARS, max_size=2), max_size=3), JSON
)


def steps_of(field):
    """Turn `messages[0].role` into its keys and indexes."""
    return tuple(int(step) if step.isdigit() else step for step in re.findall(r"\w+", field))


def places_in(value, place=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from places_in(value[key], (*place, key))


def put(body, place, value):
    *within, last = place
    try:
        for step in within:
            body = body[step]
        body[last] = value
    except (KeyError, IndexError, TypeError):
        pass  # An earlier change has taken the place away.


@st.composite
def spoiled(draw, seed, places):
    """Return a body's bytes. `places` are the fields that it has, or that its route asks for."""
    body = json.loads(json.dumps(seed))
    for place in draw(st.lists(st.sampled_from(places), max_size=3)) if places else ():
        own = [table[place[-1]] for table in (VALID, WILD_BY_NAME) if place[-1] in table]
        put(body, place, copy.deepcopy(draw(st.one_of(*own, WILD))))
    data = json.dumps(body).encode()
    if draw(st.integers(0, 19)) == 7:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=2)) + data[at + 1 :]
    return data
