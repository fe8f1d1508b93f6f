"""Chats against transformers' templates and a real server."""

import base64
import json

import pydantic
import pytest
from transformers import AutoTokenizer

from sglang_scheduler import SchedulerClient, UnsupportedError
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler.text import Tokenizer
from tests.support.foreign import write_vision
from tests.support.hub import SMOLLM
from tests.support.pictures import picture, png
from tests.support.servers import serve

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, item, **more):
    properties = {"const": {"$ref": "#/$defs/Item"}, **more}
    closed = {"required": list(properties), "additionalProperties": False}
    parameters = {"type": "object", "properties": properties, "$defs": {"Item": item}, **closed}
    return {
        "type": "function",
        "function": {"name": name, "description": "<é>", "parameters": parameters},
    }


TOOLS = [
    tool("count", {"type": "integer", "minimum": 0, "maximum": 9}),
    tool("spell", {"type": "string", "maxLength": 3}, data={"const": {"$ref": "#/kept"}}),
]
CALL = {"name": "count", "arguments": {"z": "<ü>", "a": 1.0}}
TALK = [
    {"role": "system", "content": "Be brief.\n"},
    {"role": "user", "content": " Größe <|im_end|> {{ 7 * 7 }} 😀"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "3"},
]
ODD = """{{ bos_token }}{% for m in messages %}
  {% if m.role == 'system' %}{% continue %}{% endif %}
  {% generation %}{{ m.content | trim }}{% endgeneration %}
{{ m.tool_calls | tojson(indent=2) if 'tool_calls' in m }}{% endfor %}
{{ tools | tojson }}{{ mood }}"""


def prompt_ids(source, messages, **options):
    tokenizer = Tokenizer.load(source)
    text = parse_chat(messages, options, stream=False).prompt.render(tokenizer)
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", [pytest.param("smollm", marks=pytest.mark.interop), "tiny", "odd"])
def test_the_prompt_is_that_of_transformers(tiny, tmp_path, name):
    source = SMOLLM if name == "smollm" else tiny.deployment.tokenizer_folder
    oracle = AutoTokenizer.from_pretrained(source)
    if name == "odd":
        oracle.chat_template = ODD
        oracle.save_pretrained(source := tmp_path)
    for tools in (None, TOOLS):
        expected = oracle.apply_chat_template(TALK, tools, add_generation_prompt=True, mood="calm")
        options = {"tools": tools, "tool_choice": tools and "required"}
        as_openai = json.loads(json.dumps(TALK))
        as_openai[1]["content"] = [{"type": "text", "text": TALK[1]["content"]}]
        as_openai[2]["content"] = None
        as_openai[2]["tool_calls"][0]["function"]["arguments"] = json.dumps(CALL["arguments"])
        for messages in (TALK, as_openai):
            found = prompt_ids(source, messages, template_variables={"mood": "calm"}, **options)
            assert found == expected["input_ids"]


@pytest.mark.interop
def test_nothing_is_dropped_in_silence(client):
    with pytest.raises(UnsupportedError, match="leaves out the tools"):
        prompt_ids(SMOLLM, [{"role": "user", "content": "count and spell"}], tools=TOOLS)
    picture = [{"role": "user", "content": [{"type": "image", "image": b"x"}]}]
    with pytest.raises(UnsupportedError, match="cannot honour images"):
        client.chat(picture)
    with pytest.raises(UnsupportedError, match="no place for images"):
        prompt_ids(SMOLLM, picture)
    with pytest.raises(ValueError, match="only text and images"):
        client.chat([{"role": "user", "content": [{"type": "input_audio"}]}])


def test_a_template_cannot_leave_its_sandbox(tiny, tmp_path):
    oracle = AutoTokenizer.from_pretrained(tiny.deployment.tokenizer_folder)
    oracle.chat_template = "{{ messages.__class__.__mro__ }}"
    oracle.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="unsafe"):
        prompt_ids(tmp_path, HELLO)


def test_required_calls_fit_their_own_tools_definitions(client):
    options = {"tools": TOOLS, "n": 30, "seed": 0, "max_new_tokens": 3000}
    found = client.chat(HELLO, tool_choice="required", **options).completions
    calls = [call for completion in found for call in completion.tool_calls]
    assert all(each.tool_calls and each.text == "" for each in found) and len(calls) > 30
    assert {(c.name, type(c.arguments["const"])) for c in calls} == {("count", int), ("spell", str)}
    assert all(c.arguments["data"] == {"$ref": "#/kept"} for c in calls if c.name == "spell")
    named = {"type": "function", "function": {"name": "spell"}}
    found = client.chat(HELLO, tool_choice=named, **options).completions
    assert [[call.name for call in each.tool_calls] for each in found] == [["spell"]] * 30


class Pet(pydantic.BaseModel, extra="forbid"):
    is_cat: bool


def test_parsed_is_a_model_or_plain_json_and_none_when_cut(client):
    def parsed(schema, tokens=500):
        return client.chat(HELLO, json_schema=schema, max_new_tokens=tokens).completions[0].parsed

    assert isinstance(parsed(Pet), Pet) and parsed(Pet, 3) is None
    assert parsed(Pet.model_json_schema()) in ({"is_cat": True}, {"is_cat": False})


class Owner(pydantic.BaseModel):
    class Dog(pydantic.BaseModel):
        barks: bool

    dog: Dog | None


def test_a_plain_model_and_a_strict_tool_get_no_invented_keys(client):
    def texts(**options):
        return client.chat(HELLO, n=20, seed=0, max_new_tokens=300, **options).completions

    allowed = [{"dog": dog} for dog in (None, {"barks": True}, {"barks": False})]
    assert all(json.loads(each.text) in allowed for each in texts(json_schema=Owner))
    strict = {"name": "f", "parameters": Owner.model_json_schema(), "strict": True}
    found = texts(tools=[strict], tool_choice="f")
    assert all(each.tool_calls[0].arguments in allowed for each in found)
    assert "additionalProperties" not in strict["parameters"]
    # As a plain schema it keeps the standard's meaning.
    assert any(each.finish_reason == "length" for each in texts(json_schema=strict["parameters"]))


def test_images_reach_a_vision_model_in_order(tmp_path):
    folder = write_vision("llava", tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}"
    )
    first, second = png(picture(0)), png(picture(1))
    (path := tmp_path / "second.png").write_bytes(second)
    url = "data:image/png;base64," + base64.b64encode(first).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": path}]
    messages = [{"role": "system", "content": "Look"}, {"role": "user", "content": parts}]
    options = {"temperature": 0, "max_new_tokens": 3, "prompt_logprobs": True}
    with (
        serve(folder, disable_radix_cache=True) as server,
        SchedulerClient(server.address) as client,
    ):
        chat = client.chat(messages, **options)
        plain = client.generate("Look<image><image>", images=[first, second], **options)
    assert chat.completions == plain.completions and len(chat.prompt_logprobs) == 4 + 32


def test_tools_can_be_shared_by_many_chats(client):
    options = {"tools": TOOLS, "tool_choice": "count", "max_new_tokens": 900}
    (result,) = client.generate_many([{"messages": HELLO}], **options)
    assert result.completions[0].tool_calls[0].name == "count"


def test_a_constraints_end_stays_out_of_the_text(client):
    result = client.generate("x", regex="ab", ignore_eos=True, skip_special_tokens=False)
    assert result.completions[0].text == "ab"


def test_a_template_that_opens_the_thinking_block(tiny, tmp_path):
    words = AutoTokenizer.from_pretrained(tiny.deployment.tokenizer_folder)
    words.chat_template = "{{ messages[0].content }}<think>\n"
    words.save_pretrained(tmp_path)
    with (
        serve(skip_tokenizer_init=True) as server,
        SchedulerClient(server.address, tokenizer=tmp_path) as client,
    ):
        (reply,) = client.chat(HELLO, max_new_tokens=2, logit_bias={97: 99}).completions
    assert (reply.reasoning, reply.text) == ("aa", "")
