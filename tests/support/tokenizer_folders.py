"""Folders whose side files add to tokenizer.json, and what transformers makes of them."""

import codecs
import json

from transformers import AutoTokenizer

from sglang_ref_server.checkpoint.tiny import tokenizer

TEXT = "Hi <|im_start|> <eot> a  <new> <extra><img>! x<|im_end|> y"
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
_NAMES = "{{ messages[0].content }} {{ eos_token }} {{ eot_token }} {{ picture }}"
_TEMPLATE = _NAMES + "\n{% if tools %}{{ tools[0].function.name }}{% endif %}"
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
_CONFIG, _MAP = "tokenizer_config.json", "special_tokens_map.json"
_TOOL_USE = "additional_chat_templates/tool_use.jinja"


def _listing(**tokens):
    entries = {i.strip("_"): _FLAGS | token for i, token in tokens.items()}
    return {"added_tokens_decoder": entries}


# Each case has the files to write. A config is laid over tiny's.
CASES = {
    "named": {_CONFIG: {"eot_token": "<eot>", "extra_special_tokens": {"picture": "<img>"}}},
    "named-object": {
        _CONFIG: {"eot_token": {"__type": "AddedToken", "content": "<eot>", "special": True}}
    },
    "named-in-vocabulary": {_CONFIG: {"eos_token": "!"}},
    "unnamed": {_CONFIG: {"additional_special_tokens": ["<extra>", "<eot>"]}},
    "decoder": {
        _CONFIG: _listing(
            _260={"content": "<eot>", "special": True},
            _259={"content": "<new>", "special": False, "lstrip": True},
        )
    },
    "decoder-gap": {_CONFIG: _listing(_300={"content": "<new>", "special": True})},
    "decoder-flags": {
        _CONFIG: _listing(_258={"content": "<|im_end|>", "special": True, "rstrip": True})
    },
    "decoder-named": {
        _CONFIG: _listing(_259={"content": "<eot>", "special": False}) | {"eos_token": "<eot>"}
    },
    "map-wins": {_MAP: {"eos_token": {"content": "<eot>", **_FLAGS}}},
    "map-loses": {_MAP: {"eos_token": "<eot>"}, _CONFIG: _listing()},
    "added-tokens": {"added_tokens.json": {"<extra>": 260, "<new>": 259}},
    "split": {_CONFIG: {"split_special_tokens": True}},
    "templates": {
        "chat_template.jinja": "plain " + _NAMES,
        _TOOL_USE: "for tools\n" + _TEMPLATE,
        "additional_chat_templates/rag.jinja": "other",
    },
}


def write(case, folder, *, as_windows=False):
    files = {name: json.loads(text) for name, text in tokenizer.files().items()}
    config = files[_CONFIG] | {"chat_template": _TEMPLATE} | CASES[case].get(_CONFIG, {})
    for name, content in (files | CASES[case] | {_CONFIG: config}).items():
        data = (content if isinstance(content, str) else json.dumps(content, indent=1)).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") if as_windows else data
        (folder / name).write_bytes(data)
    return folder


def expected(case, folder):
    """Returns the ids of TEXT, their text without special tokens, and two prompts."""
    oracle = AutoTokenizer.from_pretrained(write(case, folder))
    ids = oracle.encode(TEXT)
    prompts = [
        oracle.apply_chat_template(MESSAGES, tools=tools, tokenize=False) for tools in (None, TOOLS)
    ]
    return ids, oracle.decode(ids, skip_special_tokens=True), prompts
