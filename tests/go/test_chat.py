"""Go renders the prompts that transformers does."""

import base64
import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from sglang_ref_server.checkpoint.tiny import tokenizer as tiny_tokenizer
from sglang_scheduler import SchedulerClient
from tests.support.foreign import write_vision
from tests.support.go_gateway import go_gateway, reply_text
from tests.support.hub import SMOLLM
from tests.support.pictures import picture, png
from tests.support.servers import serve

QWEN = r"""
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
    {%- for tool in tools %}{{ "\n" }}{{ tool | tojson }}{% endfor %}
    {{- "\nAnswer with {\"name\": <name>}} | tojson<|im_end|>\n" }}
{%- endif %}
{%- set ns = namespace(query=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == "user" and not message.content.startswith('<tool_response>') %}
        {%- set ns.query = messages|length - 1 - loop.index0 %}{% break %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set content = message.content %}
    {%- if loop.index0 < ns.query and '</think>' in content %}
        {%- set content = content.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {%- if message.role != "tool" or messages[loop.index0 - 1].role != "tool" %}
        {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- endif %}
    {{- content }}
    {%- for call in message.tool_calls %}
        {%- if call.function %}{% set call = call.function %}{% endif %}
        {{- '<tool_call>{"name": "' + call.name + '", "arguments": ' }}{{ call.arguments|tojson }}}
        {%- for name, value in call.arguments|items %}{{ name }}={{ value|string }};{% endfor %}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""
LLAMA = r"""{{- bos_token }}
{#- The model's system turn is always there. #}
{%- if not date_string is defined %}{% set date_string = "26 Jul 2024" %}{% endif %}
{%- if messages[0]['role'] == 'system' %}
    {%- set system = messages[0]['content']|trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
[system] {{ date_string }} {{ system | default('') }}
  {% if tools is not none %}
    {% for t in tools %}
{{ t | tojson(indent=4) }}
{{ t | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
    {% endfor %}
  {% endif %}
{% for message in messages %}
  {% if 'tool_calls' in message %}
    {{ message.tool_calls[0].function.arguments | tojson }}
  {% elif message.role in ['tool', 'ipython'] %}
    {{ message.content | tojson if message.content is iterable else message.content }}
  {% else %}
    {% generation %}[{{ message.role }}] {{ message.content | trim }}{% endgeneration %}
  {% endif %}
{% endfor %}
{{ eos_token }}
""".replace("\n", "\r\n")
MISTRAL = r"""
{%- set turns = messages | rejectattr("role", "equalto", "system") | list %}
{%- set users = turns | selectattr("role", "equalto", "user") | list %}
{%- if turns[0].role != "user" %}{{ raise_exception("the user speaks first") }}{% endif %}
{%- for message in turns %}
    {%- if message["role"] == "user" %}
        {%- if tools is not none and (message == users[-1]) %}[AVAILABLE_TOOLS] [
            {%- for tool in tools %}
                {%- for key, val in tool.function.items() if key != "return" %}
                    {{- '"' + key + '": ' + val|tojson }}{{ ", " if not loop.last }}
                {%- endfor %}
            {%- endfor %}]
        {%- endif %}
        {{- "[INST] " + message["content"] + "[/INST]" }}
    {%- elif message.tool_calls is defined and message.tool_calls is not none %}
        {%- for call in message.tool_calls %}
            {%- set out = call.function|tojson %}
            {%- if call.id|length != 9 %}{{ raise_exception("bad id") }}{% endif %}
            {{- out[:-1] + ', "id": "' + call.id + '"}' }}
        {%- endfor %}
    {%- else %}{{ " " + message.content|string|trim + eos_token }}{{ message.tool_call_id }}
    {%- endif %}
{%- endfor %}
"""
PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"

ODD = ' <b>é & 你好 😀 "it\'s" \\ \u2028\x7f\b {{ 1 }}\n\x1c'
VALUES = {"z": ODD, "a": [1, 1.0, 1e-5, 1e16, 1234567.5, True, None, "it's"], "e": {}, "l": []}
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}}, "default": VALUES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ODD, "parameters": SCHEMA}}
    for name in ("look_up", "add_up")
]
CALL = {"id": "123456789", "type": "function", "function": {"name": "look_up", "arguments": VALUES}}
HELLO = [{"role": "user", "content": "Hello"}]
LONG = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": ODD},
    {"role": "assistant", "content": "<think>hm</think>\n\nYes."},
    {"role": "user", "content": "Look it up."},
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": ODD, "tool_call_id": "123456789"},
    {"role": "tool", "content": "2", "tool_call_id": "123456789"},
]
CHATS = [
    {"messages": HELLO},
    {"messages": HELLO, "variables": {"enable_thinking": False, "date_string": "today"}},
    {"messages": LONG, "variables": {"add_generation_prompt": False}},
    {"messages": LONG[2:]},
    {"messages": HELLO, "tools": TOOLS},
    {"messages": LONG, "tools": TOOLS},
]


def save_tiny(folder, template=None):
    files = tiny_tokenizer.files() | ({"chat_template.jinja": template} if template else {})
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())
    return folder


def as_openai_sends_it(chat):
    chat = json.loads(json.dumps(chat))
    for call in (call for message in chat["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return {"chat": chat}


@pytest.mark.parametrize(
    "name", [pytest.param("smollm", marks=pytest.mark.interop), "tiny", "qwen", "llama", "mistral"]
)
def test_prompts_are_those_of_transformers(drive, name, tmp_path):
    if name == "smollm":
        hf_hub_download(SMOLLM, "tokenizer.json")
        folder, chats = Path(hf_hub_download(SMOLLM, "tokenizer_config.json")).parent, CHATS[:4]
    else:
        template = {"qwen": QWEN, "llama": LLAMA, "mistral": MISTRAL}.get(name)
        folder, chats = save_tiny(tmp_path, template), CHATS
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    for chat, ours in zip(chats, drive(folder, [*map(as_openai_sends_it, chats)]), strict=True):
        options = {"add_generation_prompt": True, "tokenize": False, **chat.get("variables", {})}
        try:
            prompt = theirs.apply_chat_template(chat["messages"], chat.get("tools"), **options)
        except TemplateError as error:
            assert str(error) in ours["error"]
        else:
            assert (ours.get("error"), ours["text"]) == (None, prompt)


def test_a_template_that_expects_parts_gets_them(drive, tmp_path):
    assert drive(save_tiny(tmp_path, PARTS), [{"chat": CHATS[0]}])[0]["text"] == "Hello"


def test_images_reach_a_vision_model_as_pythons_do(drive, tmp_path):
    def ask(*seeds):
        urls = [
            "data:image/png;base64," + base64.b64encode(png(picture(s))).decode() for s in seeds
        ]
        first, second = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
        parts = [{"type": "text", "text": "and"}, second]
        return [{"role": "user", "content": each} for each in ("Look", [first], parts)]

    folder = write_vision("llava", tmp_path)
    (folder / "chat_template.jinja").write_text(
        PARTS.replace("part.text", "part.text or '<image>'")
    )
    chats, options = (
        [ask(0, 1), ask(1, 0)],
        {"temperature": 0, "max_new_tokens": 3, "logprobs": True},
    )
    with (
        serve(folder, disable_radix_cache=True) as server,
        SchedulerClient(server.address) as client,
    ):
        theirs = [client.chat(messages, **options).completions[0] for messages in chats]
        ours = drive(folder, [{"target": server.address, "chat": {"messages": m}} for m in chats])
    for in_python, in_go in zip(theirs, ours, strict=True):
        assert in_go["ids"] == list(in_python.token_ids)
        assert [each["Logprob"] for each in in_go["logprobs"]] == [
            each.logprob for each in in_python.logprobs
        ]
    assert ours[0]["logprobs"] != ours[1]["logprobs"]


def test_the_gateway_example_says_what_python_gets(tiny, go_program):
    text = "<script> <|im_end|>"
    # tiny's id of a byte is the byte, so this is the prompt with the user's text kept as text.
    ids = [257, *f"user\n{text}".encode(), 258, *b"\n", 257, *b"assistant\n"]
    with SchedulerClient(tiny.address) as client:
        (sample,) = client.generate(ids, max_new_tokens=24, temperature=0).completions
    expected = bytes(i for i in sample.token_ids if i < 256).decode(errors="replace")
    stop = next(char for char in expected[2:] if char != "\ufffd")
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 24, "temperature": 0}
    with go_gateway(go_program, chat=[tiny.address]) as url:
        assert reply_text(url, **body) == expected
        assert reply_text(url, **body, stop=stop) == expected.partition(stop)[0]
