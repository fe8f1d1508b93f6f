"""With each public template, both clients' chats make the prompts that transformers does."""

import copy
import itertools
import json
from functools import partial

import pytest
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from sglang_scheduler import UnsupportedError
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler.text import Tokenizer
from tests.support import trl_templates

pytestmark = pytest.mark.interop

ODD = ' <b>é & 你好 😀 "it\'s" \\ {{ 1 }}\n'
PROPERTIES = {
    "city": {"type": "string", "description": ODD},
    "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "default": "celsius"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Days from now."},
    "near": {"type": "object", "properties": {"lat": {"type": "number"}}, "required": ["lat"]},
    "exact": {"type": "boolean", "description": "No guesses."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ODD, "parameters": SCHEMA}}
    for name in ("get_weather", "get_tides")
]
ARGUMENTS = {"city": ODD, "days": [1, 2], "near": {"lat": 48.0, "z": None}, "exact": True}
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "get_weather", "arguments": ARGUMENTS},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


ASK = turn("user", "How is the weather?")
CALLED = [
    ASK,
    turn("assistant", "", reasoning_content="I will look.", tool_calls=[CALL]),
    turn("tool", ODD, name="get_weather", tool_call_id=CALL["id"]),
]
CHATS = {
    "plain": {"messages": [ASK]},
    "turns": {
        "messages": [turn("system", " Be brief.\n"), ASK, turn("assistant", ODD), turn("user", ODD)]
    },
    "tools": {"messages": [turn("system", "Be brief."), ASK], "tools": TOOLS},
    "call": {"messages": CALLED, "tools": TOOLS},
    "call without tools": {"messages": CALLED},
    "reasoning": {
        "messages": [
            *(ASK, turn("assistant", "Warm.", reasoning_content="It is July.\n")),
            *(ASK, turn("assistant", "Still warm.")),
            *(ASK, turn("assistant", "<think>\nIt rains.\n</think>\n\nWet.")),
            ASK,
        ],
        "variables": {"enable_thinking": False},
    },
    "image": {"messages": [turn("user", [text("What is "), IMAGE, text(" here?")])]},
    "prefill": {"messages": [ASK, turn("assistant", "It is ")], "continue_final_message": True},
}

# The exceptions. These templates ignore `tools`, so the clients refuse a chat that offers some.
WITHOUT_TOOLS = """
    cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3 deepseekv3_v2
    deepseekv3_v3 deepseekv3_v4 deepseekv3_v5 deepseekv3_v6 gemma3 idefics2 idefics3 llama3
    llama3_1_v2 llava_next mistral mistral_v2 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5
    phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2
"""
# These print a list of parts with its brackets, or drop it, so the clients refuse an image.
WITHOUT_IMAGES = """
    cohere2 gemma laguna laguna_v2 laguna_v3 laguna_v4 lfm2 lfm2_v2 llama3 llama3_1 llama3_1_v2
    llama3_2 nemotron_3_5_lightning nemotron_3_nano nemotron_3_super nemotron_3_ultra qwen3
    qwen3_instruct_2507 qwen3_instruct_2507_v2 qwen3_thinking_2507
"""
# The rest need another form of message. The clients find that out, and transformers is given it.
# These drop content that is a string.
ONLY_PARTS = ["idefics2", "idefics3", "llava_next", "smolvlm"]
# These write a call only if the content is null.
NULL_CONTENT = ["deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3"]
# These add the arguments to a string.
TEXT_ARGUMENTS = [*NULL_CONTENT, "deepseekv3", *(f"deepseekv3_v{n}" for n in (2, 4, 5, 6))]


def as_openai_sends_it(chat):
    chat = copy.deepcopy(chat)
    for call in (call for message in chat["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(ARGUMENTS, ensure_ascii=False)
    return chat


def in_transformers(oracle, name, source, chat):
    """The prompt, or None for an error."""
    chat = as_openai_sends_it(chat) if name in TEXT_ARGUMENTS else copy.deepcopy(chat)
    for message in chat["messages"]:
        if isinstance(content := message["content"], list):  # A processor does this too.
            message["content"] = [{"type": "image"} if part == IMAGE else part for part in content]
        elif name in ONLY_PARTS:
            message["content"] = [text(content)]
    continues = chat.get("continue_final_message", False)
    options = {"chat_template": source, "tools": chat.get("tools"), **chat.get("variables", {})}
    options |= {"add_generation_prompt": not continues, "continue_final_message": continues}
    if name in NULL_CONTENT and "tool_calls" in str(chat):  # apply_chat_template drops a null.
        messages = [
            message | {"content": message["content"] or None} for message in chat["messages"]
        ]
        return render_jinja_template([messages], **options, **oracle.special_tokens_map)[0][0]
    try:
        return oracle.apply_chat_template(chat["messages"], tokenize=False, **options)
    except Exception:
        return None


def in_python(tokenizer, source, chat):
    """The answer has the shape of Go's."""
    options = as_openai_sends_it(chat) | {"chat_template": source}
    messages, options["template_variables"] = options.pop("messages"), options.pop("variables", {})
    try:
        return {"text": parse_chat(messages, options, stream=False).prompt.render(tokenizer)}
    except (ValueError, UnsupportedError) as error:
        return {"error": str(error)}


def refusal(name, chat, render):
    """What the clients must say in place of transformers' prompt, if anything."""
    if name in WITHOUT_TOOLS.split() and "tools" in chat:
        assert render(chat) == render(chat | {"tools": None}), name
        return "leaves out the tool"
    if name in WITHOUT_IMAGES.split() and chat is CHATS["image"]:
        assert "'type': 'image'" in render(chat).replace('"', "'") or "What is" not in render(
            chat
        ), name
        return "no place for images"
    return None


def test_every_template_renders_as_in_transformers(drive, tmp_path):
    sources, folder = trl_templates.templates(), trl_templates.write_folder("qwen3", tmp_path)
    oracle, tokenizer = PreTrainedTokenizerFast.from_pretrained(folder), Tokenizer.load(folder)
    cases = list(itertools.product(sources, CHATS))
    asked = [
        {"template": sources[name], "chat": as_openai_sends_it(CHATS[kind])} for name, kind in cases
    ]
    wrong, rendered = [], set()
    for (name, kind), in_go in zip(cases, drive(folder, asked), strict=True):
        chat, render = CHATS[kind], partial(in_transformers, oracle, name, sources[name])
        prompt = render(chat)
        cause = "" if prompt is None else refusal(name, chat, render)
        for client, ours in (("Go", in_go), ("Python", in_python(tokenizer, sources[name], chat))):
            if cause is None and ours.get("text") == prompt:
                rendered.add(name)
            elif cause is None or "error" not in ours or cause not in ours["error"]:
                wrong.append((client, name, kind, ours.get("error") or ours["text"], prompt))
    assert wrong == []
    assert len(rendered) == len(sources) == 108
